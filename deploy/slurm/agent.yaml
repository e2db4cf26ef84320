# /etc/stallwatch/agent.yaml on every compute node, for ../systemd/stallwatch-agent.service.
coordinator: head-node:9474
tls_ca: /etc/stallwatch/tls.crt  # a copy of the coordinator's, or the authority that signed it
agent_token_file: /etc/stallwatch/agent-token  # readable by root alone
http: 0.0.0.0:9473  # with no token, this serves /metrics and /healthz only
share_hook: true  # for jobs in containers, and any other job that has no stallwatch of its own
gpu:
  pci_devices: /sys/bus/pci/devices  # to notice a GPU that the driver does not list
