"""Runs the project on a local Kubernetes cluster: `make demo`, `make e2e` and `make soak`.

`cluster` starts the cluster, and `install` builds the working tree's images and installs the chart.
`scenarios` and `soak` then act as users do: they change objects with kubectl, and send requests
from a client pod (`clients`) that runs the programs in `pods`. `timeouts` needs no cluster: it
tests each documented timeout at its real duration.
"""
