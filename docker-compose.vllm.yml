# vLLM runs the chat model over several GPUs, and Despina does the rest: docker compose --file docker-compose.vllm.yml up
services:
  vllm:
    image: vllm/vllm-openai:v0.36.0
    entrypoint: [vllm, serve]
    # It takes this share of each of its GPUs. Despina's other models have what that leaves of the first.
    command: >-
      ${DESPINA_CHAT_MODEL:-Qwen/Qwen3-4B-Instruct-2507}
      ${DESPINA_CHAT_REVISION:+--revision $DESPINA_CHAT_REVISION}
      --tensor-parallel-size ${DESPINA_VLLM_GPUS:-2} --gpu-memory-utilization ${DESPINA_VLLM_SHARE:-0.85}
      --structured-outputs-config.backend guidance --enable-prompt-tokens-details --trust-request-chat-template
      ${DESPINA_VLLM_ARGS:-}
    environment:
      - VLLM_API_KEY=${DESPINA_ENGINE_KEY:-}
      - VLLM_NO_USAGE_STATS=1
      - HF_TOKEN
      - HF_ENDPOINT
      - HF_HUB_OFFLINE
      - HTTP_PROXY${http_proxy:+=$http_proxy}
      - HTTPS_PROXY${https_proxy:+=$https_proxy}
      - NO_PROXY${no_proxy:+=$no_proxy}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    volumes:
      - vllm:/root/.cache
    # Its workers talk through shared memory.
    shm_size: 16gb
    init: true
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8000/health')
      interval: 5s
      timeout: 5s
      start_period: 2h

  triton:
    extends: {file: docker-compose.yml, service: triton}
    command: >-
      despina serve --triton-only --triton-host 0.0.0.0 --triton-port 8001 --triton-http-port 8002
      --status-port 8003 --log-format json --device cuda --engine-url http://vllm:8000
      --checkpoint chat=${DESPINA_CHAT_MODEL:-Qwen/Qwen3-4B-Instruct-2507}${DESPINA_CHAT_REVISION:+@$DESPINA_CHAT_REVISION}
      --checkpoint vision=${DESPINA_VISION_MODEL:-Qwen/Qwen3-VL-2B-Instruct}
      --checkpoint transcription=${DESPINA_TRANSCRIPTION_MODEL:-openai/whisper-large-v3-turbo}
      --checkpoint speech=${DESPINA_SPEECH_MODEL:-rhasspy/piper-voices}
      --checkpoint embeddings=${DESPINA_EMBEDDINGS_MODEL:-Qwen/Qwen3-Embedding-0.6B}
      ${DESPINA_RERANK_MODEL:+--checkpoint classification=$DESPINA_RERANK_MODEL}
      --checkpoint images=${DESPINA_IMAGES_MODEL:-SimianLuo/LCM_Dreamshaper_v7}
      ${DESPINA_ARGS:-}
    environment:
      - DESPINA_ENGINE_KEY
    # vLLM does not start unless its whole share is free, so it goes first.
    depends_on:
      vllm:
        condition: service_healthy

  frontend:
    extends: {file: docker-compose.yml, service: frontend}

volumes:
  cache:
  engines:
  data:
  vllm:
