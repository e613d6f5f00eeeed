# For a machine with an NVIDIA GPU. With none: docker compose --file docker-compose.cpu.yml up
services:
  triton:
    # Compose builds an image only if its name is new, so each file has its own. No registry has either.
    image: ${COMPOSE_PROJECT_NAME}-triton-gpu
    pull_policy: never
    build:
      context: .
      dockerfile: deploy/triton.Dockerfile
      target: gpu
    # With --device cuda, a GPU that cannot be used stops the server, which would otherwise run on the CPU.
    command: >-
      despina serve --triton-only --triton-host 0.0.0.0 --triton-port 8001 --triton-http-port 8002
      --status-port 8003 --log-format json --device cuda
      --checkpoint chat=${DESPINA_CHAT_MODEL:-Qwen/Qwen3-4B-Instruct-2507}
      --checkpoint vision=${DESPINA_VISION_MODEL:-Qwen/Qwen3-VL-2B-Instruct}
      --checkpoint transcription=${DESPINA_TRANSCRIPTION_MODEL:-openai/whisper-large-v3-turbo}
      --checkpoint speech=${DESPINA_SPEECH_MODEL:-rhasspy/piper-voices}
      --checkpoint embeddings=${DESPINA_EMBEDDINGS_MODEL:-Qwen/Qwen3-Embedding-0.6B}
      ${DESPINA_RERANK_MODEL:+--checkpoint classification=$DESPINA_RERANK_MODEL}
      --checkpoint images=${DESPINA_IMAGES_MODEL:-SimianLuo/LCM_Dreamshaper_v7}
      ${DESPINA_ARGS:-}
    environment:
      - DESPINA_ADMIN_KEY
      - HF_TOKEN
      - HF_ENDPOINT
      - HF_HUB_OFFLINE
      # From either spelling. The lower-case names are left to the proxies in Docker's own config.json.
      - HTTP_PROXY${http_proxy:+=$http_proxy}
      - HTTPS_PROXY${https_proxy:+=$https_proxy}
      - NO_PROXY${no_proxy:+=$no_proxy}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    volumes:
      - cache:/cache
      - engines:/cache/despina/engines
    # Tensors pass between stages through shared memory, and Docker's default of 64 MB is too small.
    shm_size: 4gb
    init: true
    restart: unless-stopped
    stop_grace_period: 35s
    healthcheck:
      # No proxy may take this.
      test:
        - CMD
        - python3
        - -c
        - import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8003/health/ready')
      interval: 5s
      timeout: 5s
      # The first start downloads the model and compiles its engine.
      start_period: 2h

  frontend:
    build:
      context: .
      dockerfile: deploy/frontend.Dockerfile
    # The port is published on loopback, which the server cannot see. --allow-host has it refuse DNS rebinding.
    command: >-
      despina serve --frontend-only --host 0.0.0.0 --port 8000 --triton-address triton:8001 --log-format json
      --allow-host localhost ${DESPINA_FRONTEND_ARGS:-}
    environment:
      - DESPINA_API_KEY
      - DESPINA_ADMIN_KEY
      - DESPINA_STORE
      - OTEL_EXPORTER_OTLP_ENDPOINT
      - OTEL_EXPORTER_OTLP_PROTOCOL
      - OTEL_EXPORTER_OTLP_HEADERS
    volumes:
      - data:/data
    ports:
      - ${DESPINA_HOST:-127.0.0.1}:${DESPINA_PORT:-8000}:8000
    depends_on:
      triton:
        condition: service_healthy
    init: true
    restart: unless-stopped
    stop_grace_period: 35s
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8000/health/ready')
      interval: 5s
      timeout: 5s
      start_period: 30s

volumes:
  cache:
  engines:
  data:
