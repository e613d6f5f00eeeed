{{- define "despina.name" -}}
{{ .Release.Name | trunc 36 | trimSuffix "-" }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "despina.labels" -}}
app.kubernetes.io/name: despina
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "despina.unprivileged" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "despina.pod" -}}
automountServiceAccountToken: false
# Or a service called `despina` would set DESPINA_* variables.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
{{- with .Values.images.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The metadata of what makes the Secret. Takes the root and a weight. */}}
{{- define "despina.hook" -}}
name: {{ include "despina.name" (first .) }}-secret
labels: {{- include "despina.labels" (list (first .) "secret") | nindent 2 }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- define "despina.store" -}}
{{- if .Values.store.secret -}}
- name: DESPINA_STORE
  valueFrom:
    secretKeyRef: {name: {{ .Values.store.secret }}, key: DESPINA_STORE}
{{- else -}}
- name: DESPINA_STORE
  value: postgresql://despina@{{ include "despina.name" . }}-store/despina
- name: PGPASSWORD
  valueFrom:
    secretKeyRef: {name: {{ include "despina.name" . }}, key: PGPASSWORD}
{{- end }}
{{- end }}

{{/* Helm reads every number as a float, and `quote` alone would write a million as 1e+06. */}}
{{- define "despina.argument" -}}
{{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end }}

{{/* Takes the operator's strategy and a pod's GPUs. By default a new pod would wait for GPUs that the old one holds. */}}
{{- define "despina.strategy" -}}
{{- $surge := ternary 0 1 (gt (int (last .)) 0) }}
{{- $update := dict "maxSurge" $surge "maxUnavailable" (sub 1 $surge) }}
{{- first . | default (dict "type" "RollingUpdate" "rollingUpdate" $update) | toJson }}
{{- end }}

{{/* The variables of a container that downloads models. */}}
{{- define "despina.hub" -}}
{{- range $name, $value := .Values.hubEnv }}
- {name: {{ quote $name }}, value: {{ include "despina.argument" $value }}}
{{- end }}
{{- with .Values.hubSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ . }}, key: HF_TOKEN}
{{- end }}
{{- end }}
