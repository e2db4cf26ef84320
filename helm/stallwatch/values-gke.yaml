# For GKE Standard with Google's driver installer. Autopilot does not allow the agent's privileges.
# It sets no priority, because GKE allows system-node-critical only in a namespace that has a quota for it.
agent:
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: Exists}]
  tolerations: [{operator: Exists}]
  # There is no NVIDIA runtime. Only a privileged container gets the devices without claiming a GPU, and only those
  # that exist when it starts.
  securityContext: {privileged: true}
  gpu:
    waitFor: /dev/nvidiactl
    kernelLog: /dev/kmsg
  settings:
    gpu: {pci_devices: /sys/bus/pci/devices}
  extraEnv: [{name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}]
  extraVolumes: [{name: driver, hostPath: {path: /home/kubernetes/bin/nvidia, type: DirectoryOrCreate}}]
  extraVolumeMounts: [{name: driver, mountPath: /usr/local/nvidia, readOnly: true}]
