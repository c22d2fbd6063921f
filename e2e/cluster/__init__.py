"""A local Kubernetes cluster: kind if Docker is available, and otherwise plain processes.

`base.LocalCluster` is the interface, and `kind` and `processes` implement it. The process-based
cluster isolates the control plane and each node in Linux namespaces (`network`, `node`), and
builds its images with `buildah`.
"""
