{{- $name := include "despina.name" . }}
{{- $labels := include "despina.labels" (list . "frontend") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-frontend
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.frontend.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "despina.pod" . | nindent 6 }}
      securityContext: {runAsNonRoot: true, runAsUser: 65534}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      initContainers:
        - name: wait-for-store
          image: {{ .Values.images.frontend | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          command:
            - python3
            - -c
            - | {{- .Files.Get "files/wait_for_store.py" | nindent 14 }}
          env: {{- include "despina.store" . | nindent 12 }}
          resources: {{ toJson .Values.frontend.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- include "despina.unprivileged" . | nindent 12 }}
      containers:
        - name: frontend
          image: {{ .Values.images.frontend | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          command: [despina, serve]
          args:
            - --frontend-only
            - --host=0.0.0.0
            - --port=8000
            - --log-format=json
            - --drain-seconds={{ int .Values.drainSeconds }}
            {{- range .Values.groups }}
            - --triton-address={{ $name }}-triton-{{ .name }}:8001
            {{- end }}
            {{- range .Values.frontend.args }}
            - {{ include "despina.argument" . }}
            {{- end }}
          env:
            - name: DESPINA_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ .Values.apiKeySecret | default $name }}, key: DESPINA_API_KEY}
            {{- include "despina.store" . | nindent 12 }}
            {{- range $variable, $value := .Values.frontend.env }}
            - {name: {{ quote $variable }}, value: {{ include "despina.argument" $value }}}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            # With `any`, a group that is down does not take the other groups' models out of service.
            httpGet: {path: "/health/ready?any", port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # For the Service to stop sending requests, which a draining frontend would refuse.
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{ toJson .Values.frontend.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- include "despina.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: uploads, mountPath: /tmp}
      volumes:
        - {name: uploads, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ .Values.frontend.serviceType }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-frontend
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
