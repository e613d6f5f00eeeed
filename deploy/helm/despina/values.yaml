# No image is published: build the first two from deploy/, and push them to a registry of yours.
images:
  frontend: despina-frontend:0.1.0
  triton: despina-triton:0.1.0
  vllm: vllm/vllm-openai:v0.36.0
  pullPolicy: IfNotPresent
  pullSecrets: []

# The name of a Secret of yours. Its DESPINA_API_KEY holds keys, with commas between them. With none, a hook
# makes one key in the cluster, and keeps it through upgrades. It needs the right to create a Role.
apiKeySecret: ""
# The name of a Secret with HF_TOKEN, for gated models.
hubSecret: ""
# Variables for the pods that download models, such as {HF_HUB_OFFLINE: 1}, HF_ENDPOINT or HTTPS_PROXY.
hubEnv: {}
# How long open requests may go on when a pod is told to stop.
drainSeconds: 60

frontend:
  replicas: 2
  # More flags of `despina serve`, such as [--cors-origin, "https://chat.example.com"].
  args: []
  # Variables, such as {OTEL_EXPORTER_OTLP_ENDPOINT: "http://collector:4318"}.
  env: {}
  serviceType: ClusterIP
  resources:
    requests: {cpu: 500m, memory: 512Mi}

# Each group is a set of like Tritons, and overrides `groupDefaults`. One request passes through only one Triton, so
# models that it chains (ASR, chat and TTS; a language model and an image model) belong in one group.
# A request that names no model gets the first, in this order, that does its job. MODEL@REVISION pins one.
groups:
  - name: chat
    models: [Qwen/Qwen3-4B-Instruct-2507, openai/whisper-large-v3-turbo, rhasspy/piper-voices]
  - name: embeddings
    models: [Qwen/Qwen3-Embedding-0.6B]

groupDefaults:
  args: []
  gpus: 1
  # Without autoscaling.
  replicas: 1
  # A Deployment's. By default a pod with GPUs stops before its successor starts, so a rollout needs no spare GPU.
  strategy: {}
  # The metric must reach Kubernetes' custom metrics API, as it does through Prometheus and its adapter.
  autoscaling: {enabled: true, minReplicas: 1, maxReplicas: 4, queueLength: 4}
  resources:
    requests: {cpu: "2", memory: 16Gi}
  sharedMemory: 4Gi
  # A PersistentVolumeClaim for weights and engines. With none, each new pod downloads and compiles.
  cacheClaim: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # vLLM runs the group's first model, over this many GPUs of one node, in pods of its own that do not autoscale.
  # The group's own `gpus` may then be 0, unless its other models need one.
  vllm:
    enabled: false
    gpus: 2
    # Of each GPU's memory.
    gpuShare: 0.9
    replicas: 1
    # More flags of `vllm serve`, such as [--max-model-len, 32768].
    args: []
    resources:
      requests: {cpu: "4", memory: 32Gi}
    cacheClaim: ""
    # If not the group's.
    nodeSelector: {}

store:
  # The name of a Secret whose DESPINA_STORE is a postgresql:// URL. Empty runs one PostgreSQL pod.
  secret: ""
  image: postgres:17
  size: 10Gi
  storageClass: ""

# Triton takes no API key. This lets only the frontends reach it and the store, and only Triton reach vLLM.
networkPolicy: true
