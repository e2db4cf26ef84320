# For NVIDIA's GPU Operator, which from 25.10 no longer makes `nvidia` the default runtime.
# If its NRI plugin is on, use values-gpu-operator-nri.yaml instead.
agent:
  runtimeClassName: nvidia
  # Before a driver upgrade or a MIG change, the Operator turns this label off and waits for the pods that select it.
  # An Operator before 26.7 sets no such label. There, add these flags:
  #   --set-json 'agent.nodeSelector={"nvidia.com/gpu.deploy.client":null,"nvidia.com/gpu.present":"true"}'
  nodeSelector: {nvidia.com/gpu.deploy.client: "true"}
  tolerations: [{operator: Exists}]
  priorityClassName: system-node-critical
  gpu:
    waitFor: /run/nvidia/validations/toolkit-ready
  settings:
    gpu: {pci_devices: /sys/bus/pci/devices}
