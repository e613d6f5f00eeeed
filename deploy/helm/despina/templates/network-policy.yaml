{{- if .Values.networkPolicy }}
{{- range $component, $port := dict "triton" 8001 "store" 5432 }}
{{- $labels := include "despina.labels" (list $ $component) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "despina.name" $ }}-{{ $component }}
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "despina.labels" (list $ "frontend") | nindent 14 }}
      ports:
        - port: {{ $port }}
    {{- if eq $component "triton" }}
    # Probes and metrics.
    - ports:
        - port: 8003
    {{- end }}
{{- end }}
{{- end }}
