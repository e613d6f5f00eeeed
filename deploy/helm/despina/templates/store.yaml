{{- if not .Values.store.secret }}
{{- $name := include "despina.name" . }}
{{- $labels := include "despina.labels" (list . "store") }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-store
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}-store
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "despina.pod" . | nindent 6 }}
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: postgresql
          image: {{ .Values.store.image | quote }}
          env:
            - {name: POSTGRES_USER, value: despina}
            - {name: PGDATA, value: /data/postgresql}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ $name }}, key: PGPASSWORD}
          ports:
            - {name: postgresql, containerPort: 5432}
          readinessProbe:
            exec: {command: [pg_isready, --host=127.0.0.1, --username=despina]}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext: {{- include "despina.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.store.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.store.size }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-store
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: postgresql, port: 5432, targetPort: postgresql}
{{- end }}
