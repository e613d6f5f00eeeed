{{- $name := include "despina.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- if not (and .Values.apiKeySecret .Values.store.secret) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "despina.labels" (list . "secret") | nindent 4 }}
  annotations:
    # The database's volume outlives the release, and opens only with this password.
    helm.sh/resource-policy: keep
data:
  DESPINA_API_KEY: {{ $kept.DESPINA_API_KEY | default (randAlphaNum 40 | b64enc) | quote }}
  PGPASSWORD: {{ $kept.PGPASSWORD | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
