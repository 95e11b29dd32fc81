apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
cpuManagerPolicy: none
kubeReserved: {cpu: 100m}
clusterDNS: [10.77.0.1]
clusterDomain: cluster.local
resolvConf: ""
registerWithTaints:
  - {key: nvidia.com/gpu, value: present, effect: NoSchedule}
# Only the lab's own network namespace can reach this kubelet.
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
# There is no registry to pull a collected image from again.
imageGCHighThresholdPercent: 100
runtimeRequestTimeout: 5m
# Gathering statistics would take much of the emulated CPUs' time.
evictionHard: {}
localStorageCapacityIsolation: false
volumeStatsAggPeriod: -1s
