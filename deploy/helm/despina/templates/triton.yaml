{{- $seen := dict }}
{{- range .Values.groups }}
{{- if hasKey $seen .name }}{{ fail (printf "Two groups are called '%s'." .name) }}{{ end }}
{{- $_ := set $seen .name true }}
{{- $group := mergeOverwrite (deepCopy $.Values.groupDefaults) . }}
{{- $name := printf "%s-triton-%s" (include "despina.name" $) .name }}
{{- $labels := printf "%s\ndespina/group: %q" (include "despina.labels" (list $ "triton")) .name }}
{{- $gpus := ternary (dict "limits" (dict "nvidia.com/gpu" $group.gpus)) dict (gt (int $group.gpus) 0) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $group.autoscaling.enabled }}
  replicas: {{ $group.replicas }}
  {{- end }}
  strategy: {{ include "despina.strategy" (list $group.strategy $group.gpus) }}
  # A first start downloads and compiles.
  progressDeadlineSeconds: 7200
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8003", prometheus.io/path: /metrics}
    spec:
      {{- include "despina.pod" $ | nindent 6 }}
      # The pod's first process then collects what a dead Triton leaves.
      shareProcessNamespace: true
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      nodeSelector: {{ toJson $group.nodeSelector }}
      tolerations: {{ toJson $group.tolerations }}
      containers:
        - name: triton
          image: {{ $.Values.images.triton | quote }}
          imagePullPolicy: {{ $.Values.images.pullPolicy }}
          command: [despina, serve]
          args:
            {{- range $group.models }}
            - {{ quote . }}
            {{- end }}
            - --triton-only
            - --triton-host=0.0.0.0
            - --triton-port=8001
            - --triton-http-port=8002
            - --status-port=8003
            - --log-format=json
            - --drain-seconds={{ int $.Values.drainSeconds }}
            - --device={{ ternary "cpu" "cuda" (empty $gpus) }}
            {{- if $group.vllm.enabled }}
            - --engine-url=http://{{ include "despina.name" $ }}-vllm-{{ .name }}:8000
            {{- end }}
            {{- range $group.args }}
            - {{ include "despina.argument" . }}
            {{- end }}
          {{- with include "despina.hub" $ }}
          env: {{- . | nindent 12 }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: status, containerPort: 8003}
          startupProbe:
            httpGet: {path: /health/live, port: status}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: status}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health/ready, port: status}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson (mergeOverwrite $gpus $group.resources) }}
          securityContext: {{- include "despina.unprivileged" $ | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          {{- if $group.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ $group.cacheClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ $group.sharedMemory }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  # Frontends judge each model for themselves, so one that restarts does not hide its pod's others.
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
{{- if $group.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ $group.autoscaling.minReplicas }}
  maxReplicas: {{ $group.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: despina_queue_length}
        target: {type: AverageValue, averageValue: {{ quote $group.autoscaling.queueLength }}}
  behavior:
    # An empty queue does not show that fewer would do, and a new pod is slow to start.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
{{- end }}
