{{/* Short enough for the suffixes that this chart and a StatefulSet add. It starts a Service's name, so with a letter. */}}
{{- define "trainshed.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (hasPrefix "trainshed" $name) -}}
{{- $name = printf "trainshed-%s" $name -}}
{{- end -}}
{{- if gt (len $name) 52 -}}
{{- $name = printf "%s-%s" (trunc 43 $name) (sha256sum .Release.Name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "trainshed.selector" -}}
app.kubernetes.io/name: trainshed
app.kubernetes.io/component: server
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "trainshed.labels" -}}
{{ include "trainshed.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{- define "trainshed.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Takes the root context, and "state" or "jobs". */}}
{{- define "trainshed.claim" -}}
{{- $root := first . -}}
{{- $own := printf "%s-%s" (include "trainshed.name" $root) (last .) -}}
{{- (get $root.Values.persistence (last .)).existingClaim | default $own -}}
{{- end }}

{{- define "trainshed.podTemplate" -}}
{{- $secrets := list -}}
{{- range .Values.imagePullSecrets -}}
{{- $secrets = append $secrets (dict "name" .) -}}
{{- end -}}
{{- $defaults := dict "spec" (empty $secrets | ternary dict (dict "imagePullSecrets" $secrets)) -}}
{{- with .Values.jobs.supplementalGroups -}}
{{- $_ := set $defaults "gpuSpec" (dict "securityContext" (dict "supplementalGroups" .)) -}}
{{- end -}}
{{- mergeOverwrite $defaults (deepCopy .Values.jobs.podTemplate) | toJson -}}
{{- end }}

{{/* The server's arguments, as a YAML list. */}}
{{- define "trainshed.flags" -}}
{{- $values := .Values -}}
{{- $service := printf "%s.%s.svc" (include "trainshed.name" .) .Release.Namespace -}}
{{- $flags := dict
  "executor" "kubernetes"
  "listen" (printf "0.0.0.0:%d" (int $values.service.port))
  "advertise" ($values.advertise | default $service)
  "http" ""
  "tls-cert" ""
  "tls-key" ""
  "tls-ca" ""
  "kube-namespace" .Release.Namespace
  "kube-claim" (include "trainshed.claim" (list . "jobs"))
  "kube-template" "/etc/trainshed/pod/template.json"
  "kube-worker-image" (include "trainshed.image" .)
  "kube-pull-policy" $values.image.pullPolicy
  "kube-image" ($values.jobs.image | default (include "trainshed.image" .)) -}}
{{- range $key := list "memory" "maxMemory" "maxPending" "pullTimeout" "gangTimeout" "nodeTimeout" "gpus" "gpuSharing" "gpuMemory" -}}
{{- $_ := set $flags (printf "kube-%s" (kebabcase $key)) (get $values.jobs $key) -}}
{{- end -}}
{{- if $values.http.enabled -}}
{{- $host := $values.http.expose | ternary "0.0.0.0" "127.0.0.1" -}}
{{- $_ := set $flags "http" (printf "%s:%d" $host (int $values.http.port)) -}}
{{- end -}}
{{- if $values.tls.secretName -}}
{{- $_ := set $flags "tls-cert" "/etc/trainshed/tls/tls.crt" -}}
{{- $_ := set $flags "tls-key" "/etc/trainshed/tls/tls.key" -}}
{{- if $values.tls.caKey -}}
{{- $_ := set $flags "tls-ca" "/etc/trainshed/tls/ca.crt" -}}
{{- end -}}
{{- else if $values.tls.caKey -}}
{{- fail "tls.caKey needs tls.secretName" -}}
{{- end -}}
{{- range $name, $value := $values.settings -}}
{{- if hasKey $flags $name -}}
{{- fail (printf "settings.%s: the chart sets this flag from its other values" $name) -}}
{{- end -}}
{{- $_ := set $flags $name $value -}}
{{- end -}}
{{- range $name, $value := $flags -}}
{{- range $one := kindIs "slice" $value | ternary $value (list $value) -}}
{{- /* A number from a file is a float, which would print as 1e+06. */ -}}
{{- $text := kindIs "string" $one | ternary $one (toString (int64 $one)) -}}
{{- if $text }}
{{- /* The kubelet would expand $(NAME). */}}
- {{ printf "--%s=%s" $name $text | replace "$" "$$" | toJson }}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "trainshed.container" -}}
image: {{ include "trainshed.image" . | toJson }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{ toJson .Values.server.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* Kubernetes' own gRPC probe cannot speak TLS, so this asks through the Unix socket. */}}
{{- define "trainshed.probe" -}}
exec:
  command: [trainshed, server, status]
timeoutSeconds: 10
{{- end }}
