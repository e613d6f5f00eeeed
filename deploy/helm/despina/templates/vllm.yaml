{{- range .Values.groups }}
{{- $group := mergeOverwrite (deepCopy $.Values.groupDefaults) . }}
{{- $vllm := $group.vllm }}
{{- if $vllm.enabled }}
{{- $name := printf "%s-vllm-%s" (include "despina.name" $) .name }}
{{- $labels := printf "%s\ndespina/group: %q" (include "despina.labels" (list $ "vllm")) .name }}
{{- $model := splitList "@" (first $group.models) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $vllm.replicas }}
  strategy: {{ include "despina.strategy" (list $group.strategy $vllm.gpus) }}
  progressDeadlineSeconds: 7200
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "despina.pod" $ | nindent 6 }}
      # The image's own user.
      securityContext: {runAsNonRoot: true, runAsUser: 2000, runAsGroup: 0, fsGroup: 0}
      nodeSelector: {{ toJson ($vllm.nodeSelector | default $group.nodeSelector) }}
      tolerations: {{ toJson $group.tolerations }}
      containers:
        - name: vllm
          image: {{ $.Values.images.vllm | quote }}
          imagePullPolicy: {{ $.Values.images.pullPolicy }}
          command: [vllm, serve]
          args:
            - {{ first $model | quote }}
            {{- range rest $model }}
            - --revision={{ . }}
            {{- end }}
            - --port=8000
            - --tensor-parallel-size={{ int $vllm.gpus }}
            - --gpu-memory-utilization={{ $vllm.gpuShare }}
            - --structured-outputs-config.backend=guidance
            - --enable-prompt-tokens-details
            - --trust-request-chat-template
            {{- range $vllm.args }}
            - {{ include "despina.argument" . }}
            {{- end }}
          env:
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            {{- include "despina.hub" $ | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          # It listens only once it has downloaded and loaded its model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 720
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson (mergeOverwrite (dict "limits" (dict "nvidia.com/gpu" $vllm.gpus)) $vllm.resources) }}
          securityContext: {{- include "despina.unprivileged" $ | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          {{- if $vllm.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ $vllm.cacheClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- if $.Values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "despina.labels" (list $ "triton") | nindent 14 }}
      ports:
        - port: 8000
{{- end }}
{{- end }}
{{- end }}
