"""Compares the gateway with other load balancers: throughput, latency, CPU time and memory."""
