"""What `ops` can do only for onnxruntime, because it has the pack's graph.

bench.py         exports a pack once for all providers, and splits one that fails
blame.py         finds the calls that have no translation
trial.py         runs an export on one provider: who ran each node, and the `fused` and `kernel` assertions
graphs.py        which nodes belong to which call
health.py        tells a refusal from a provider that has broken down
whole_repro.py   a reproducer that holds a call's whole graph
"""
