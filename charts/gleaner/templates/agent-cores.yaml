{{- if .Values.cores.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gleaner-agent-cores
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gleaner.labels" (list . "agent-cores") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gleaner.selector" (list . "agent-cores") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gleaner.podLabels" (list . "agent-cores") | nindent 8 }}
      annotations: {kubectl.kubernetes.io/default-container: agent}
    spec:
      {{- include "gleaner.agentPod" . | nindent 6 }}
      # The agent reads training's threads and raises borrowers' OOM scores, and the watchdog must be able to kill the agent.
      hostPID: true
      {{- include "gleaner.affinity" (list . dict) | nindent 6 }}
      {{- include "gleaner.fields" (pick .Values.cores "nodeSelector") | nindent 6 }}
      # Root owns the cgroup files and the kubelet's sockets.
      securityContext:
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
        seLinuxOptions: {type: spc_t}
      containers:
        - name: agent
          command:
            - gleaner-agent
            - cores
            - --state=/state
            - --cgroup-root=/host/cgroup
            - --period={{ .Values.cores.period }}
            - --gpus-state=/gpus
            {{- if .Values.cores.podLogs }}
            - --pod-logs=/host/logs
            {{- end }}
            - --progress-period={{ .Values.cores.progressPeriod }}
            - --lend-after={{ .Values.cores.lendAfter }}
            - --evict-after={{ .Values.cores.evictAfter }}
            - --max-threads={{ int .Values.cores.maxThreads }}
          {{- include "gleaner.agentContainer" . | nindent 10 }}
          {{- include "gleaner.endpoints" (list "metrics" 9090) | nindent 10 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # A process's oom_score_adj belongs to its own user.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: gpus-state, mountPath: /gpus, readOnly: true}
            {{- if .Values.cores.podLogs }}
            - {name: pod-logs, mountPath: /host/logs, readOnly: true}
            {{- end }}
            - {name: cgroup, mountPath: /host/cgroup}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
        - name: watchdog
          command: [gleaner-agent, watchdog, --state=/state, --cgroup-root=/host/cgroup, --timeout={{ .Values.watchdog.timeout }}]
          {{- include "gleaner.agentContainer" . | nindent 10 }}
          {{- include "gleaner.endpoints" (list "watchdog" 9091) | nindent 10 }}
          {{- include "gleaner.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: cgroup, mountPath: /host/cgroup}
        - name: device-plugin
          command: [gleaner-device-plugin, --agent-socket=/state/lender.sock]
          {{- include "gleaner.agentContainer" . | nindent 10 }}
          {{- include "gleaner.endpoints" (list "device-plugin" 9092) | nindent 10 }}
          {{- include "gleaner.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: state, mountPath: /state, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
      volumes:
        # Under /run, so that the journal lasts as long as the changes that it lists.
        - {name: state, hostPath: {path: /run/gleaner/cores, type: DirectoryOrCreate}}
        - {name: gpus-state, hostPath: {path: /run/gleaner/gpus, type: DirectoryOrCreate}}
        {{- with .Values.cores.podLogs }}
        - {name: pod-logs, hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}}
        {{- end }}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: device-plugins, hostPath: {path: {{ .Values.kubeletRoot }}/device-plugins, type: Directory}}
        - {name: pod-resources, hostPath: {path: {{ .Values.kubeletRoot }}/pod-resources, type: Directory}}
{{- end }}
