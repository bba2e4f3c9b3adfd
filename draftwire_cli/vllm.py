"""vLLM's options. One that means the same as ours works, and another says what to use."""

SAME = {
    "enable-prefix-caching": "prefix-cache",
    "max-model-len": "max-context",
    "max-num-seqs": "max-batch",
    "no-enable-prefix-caching": "no-prefix-cache",
    "ssl-certfile": "tls-cert",
    "ssl-keyfile": "tls-key",
    "tensor-parallel-size": "tensor-parallel",
}
ADVICE = {
    "--allowed-origins": "give --allowed-origin once for each",
    "--data-parallel-size": "run that many verifiers, which can share drafters",
    "--download-dir": "set HF_HUB_CACHE",
    "--enable-auto-tool-choice": "leave it out, since tool calls are always on",
    "--enable-chunked-prefill": "leave it out, and size the chunks by --prefill-chunk",
    "--enforce-eager": "leave it out, since a GPU always runs graphs",
    "--gpu-memory-utilization": "use --memory-fraction, a share of what the weights leave free",
    "--hf-token": "set HF_TOKEN",
    "--kv-cache-dtype": "leave it out, since rounding the KV would change the output",
    "--max-num-batched-tokens": "use --prefill-chunk, which counts only prompt tokens",
    "--otlp-traces-endpoint": "set OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "--pipeline-parallel-size": "use --tensor-parallel, the only way to split a target",
    "--quantization": "leave it out, since the checkpoint says how it is quantised",
    "--reasoning-parser": "use --split-reasoning",
    "--speculative-config": "use --draft-model or --method, and --max-depth",
    "--ssl-ca-certs": "use --client-ca, which also requires clients' certificates",
    "--tool-call-parser": "leave it out, or if the chat template misleads, use --tool-format",
    "--trust-remote-code": "leave it out, since no code of a checkpoint is ever run",
}


def our_name(name: str) -> str:
    """It has no leading dashes. As in vLLM, an underscore stands for a dash."""
    name = name.replace("_", "-")
    return SAME.get(name, name)
