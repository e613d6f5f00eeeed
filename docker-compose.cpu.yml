# The same services with no GPU, and small models.
services:
  triton:
    extends: {file: docker-compose.yml, service: triton}
    image: ${COMPOSE_PROJECT_NAME}-triton-cpu
    build:
      target: cpu
    command: >-
      despina serve --triton-only --triton-host 0.0.0.0 --triton-port 8001 --triton-http-port 8002
      --status-port 8003 --log-format json
      ${DESPINA_CHAT_MODEL:+--checkpoint chat=$DESPINA_CHAT_MODEL}
      ${DESPINA_VISION_MODEL:+--checkpoint vision=$DESPINA_VISION_MODEL}
      ${DESPINA_TRANSCRIPTION_MODEL:+--checkpoint transcription=$DESPINA_TRANSCRIPTION_MODEL}
      ${DESPINA_SPEECH_MODEL:+--checkpoint speech=$DESPINA_SPEECH_MODEL}
      ${DESPINA_EMBEDDINGS_MODEL:+--checkpoint embeddings=$DESPINA_EMBEDDINGS_MODEL}
      ${DESPINA_RERANK_MODEL:+--checkpoint classification=$DESPINA_RERANK_MODEL}
      ${DESPINA_IMAGES_MODEL:+--checkpoint images=$DESPINA_IMAGES_MODEL}
      ${DESPINA_ARGS:-}
    deploy: !reset null

  frontend:
    extends: {file: docker-compose.yml, service: frontend}

volumes:
  cache:
  engines:
  data:
