"""Cluster access for `llmservice status`, `restart` and `chat NAME`.

`connection` loads the kubeconfig as kubectl does, `services` summarizes and restarts LLMServices,
and `port_forward` opens a socket to a service's pod. They import the Kubernetes client, which is
slow to load, so subcommands import them lazily and this module imports nothing.
"""
