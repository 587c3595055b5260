"""Every flag of vLLM 0.32 and SGLang that Baton knows, beyond those that it has under the same name.

A flag is honoured; or ignored with a notice, if it asks for what Baton does anyway or is only
tuning; or refused, if ignoring it would change results or safety. After a change here, run
`python -m baton.cli.spellings.page > docs/flags.md`.
"""

from baton.cli.spellings import rules
from baton.cli.spellings.meaning import (
    OTHERWISE,
    Meaning,
    Rule,
    default_of,
    ignored,
    refused,
    same_as,
)

_DEFAULT = ignored("that is Baton's default")
_ACROSS_HOSTS = refused(
    "across hosts, run `baton flex` with --nnodes, --node-rank and --master-addr, "
    "and one `baton router`"
)
_STORED_FORMATS = (
    "awq awq_marlin gptq gptq_marlin marlin moe_wna16 compressed-tensors mxfp4 "
    "modelopt modelopt_fp8 modelopt_fp4"
)
_SAFETENSORS_LOADERS = "safetensors hf mistral fastsafetensors runai_streamer instanttensor layered"


def _by_value(otherwise: Meaning, **meanings: Meaning) -> dict[str, Meaning]:
    return {**meanings, OTHERWISE: otherwise}


def _each(values: str, meaning: Meaning) -> dict[str, Meaning]:
    return dict.fromkeys(values.split(), meaning)


def _for_each_key(flag: str) -> Meaning:
    notice = f"it becomes {flag}, which counts for each API key and decode worker, and gives 429"
    return same_as(flag)._replace(notice=notice)


SERVE: dict[str, Rule] = {
    # These are honoured.
    "--model= --model-path=": same_as("MODEL"),
    "-tp= --tp= --tp-size=": same_as("--tensor-parallel-size"),
    "-dp= --dp= --dp-size= --data-parallel-size=": rules.data_parallel,
    "--max-model-len= --context-length=": _by_value(
        same_as("--max-model-len"),
        **_each(
            "auto -1",
            default_of(
                "--max-model-len", "by default it is the model's own, as far as the pool holds it"
            ),
        ),
    ),
    "--dtype=": _by_value(
        same_as("--dtype"), half=same_as("--dtype", "float16"), float=same_as("--dtype", "float32")
    ),
    "--quantization= -q=": _by_value(
        same_as("--quantization"),
        **_each(
            _STORED_FORMATS,
            default_of("--quantization", "a checkpoint's own format is read from its config"),
        ),
        **_each("int8_per_channel_weight_only", same_as("--quantization", "int8")),
    ),
    "--kv-cache-dtype=": _by_value(
        same_as("--kv-cache-dtype"),
        **_each(
            "bf16 bfloat16 float16",
            default_of("--kv-cache-dtype", "unquantized KV has the model's --dtype"),
        ),
        **_each("fp8_e5m2", refused("use fp8, which is e4m3")),
    ),
    "--load-format=": _by_value(
        same_as("--load-format"),
        **_each(
            _SAFETENSORS_LOADERS,
            default_of("--load-format", "Baton reads Hugging Face's safetensors files"),
        ),
    ),
    "--mem-fraction-static= --mem-fraction= --mem-frac= --device-memory-utilization=": same_as(
        "--gpu-memory-utilization"
    ),
    "--max-running-requests=": same_as("--max-num-seqs"),
    "--max-queued-requests= --max-num-queued-reqs=": _for_each_key("--max-queued-seqs"),
    "--max-num-queued-tokens=": _for_each_key("--max-queued-tokens"),
    "--max-total-tokens=": same_as("--kv-cache-tokens"),
    "--chunked-prefill-size=": _by_value(
        same_as("--max-num-batched-tokens"),
        **_each("-1", default_of("--max-num-batched-tokens", "prompts always go in chunks")),
    ),
    "--page-size=": same_as("--block-size"),
    "--disable-radix-cache": same_as("--enable-prefix-caching", "false"),
    "--speculative-config= -sc=": rules.speculative_config,
    "--speculative-algorithm= --speculative-algo=": rules.speculative_algorithm,
    "--sampling-defaults=": _by_value(
        refused("it must be model or openai"),
        model=_DEFAULT,
        openai=same_as("--generation-config", "vllm"),
    ),
    "--generation-config=": _by_value(
        refused("give that folder's values in --override-generation-config"),
        **_each("auto vllm", same_as("--generation-config")),
    ),
    "--fastapi-root-path=": same_as("--root-path"),
    "--watchdog-timeout=": same_as("--step-timeout"),
    "--shutdown-timeout=": same_as("--router-drain-timeout"),
    "--download-dir=": same_as("HF_HUB_CACHE"),
    "--hf-token=": same_as("HF_TOKEN"),
    # These ask for what Baton does anyway.
    "--trust-remote-code --trust-remote --code-revision=": ignored(
        "Baton has its own code for each family, and never runs a checkpoint's"
    ),
    "--enable-auto-tool-choice": ignored("tool calls are always read"),
    "--enable-chunked-prefill --enable-mixed-chunk": ignored("prompts always go in chunks"),
    "--async-scheduling --disable-overlap-schedule": ignored("steps overlap wherever that pays"),
    "--enable-metrics --enable-cache-report --enable-prompt-tokens-details "
    "--enable-request-id-headers --enable-server-load-tracking": ignored("that is always on"),
    "--enable-trace": ignored("--otlp-traces-endpoint alone turns tracing on"),
    "--scheduling-policy= --schedule-policy= --schedule-low-priority-values-first": ignored(
        "requests go by priority, and in fair shares between API keys"
    ),
    "--enable-priority-scheduling": rules.priority_scheduling,
    "--language-model-only --limit-mm-per-prompt= --enable-multimodal --media-io-kwargs= "
    "--mm-processor-kwargs= --mm-processor-cache-gb= --mm-processor-cache-type= "
    "--mm-encoder-attn-backend= "
    "--mm-encoder-tp-mode= --mm-attention-backend= --skip-mm-profiling --disable-chunked-mm-input "
    "--video-pruning-rate= --allowed-local-media-path= --allowed-media-domains=+": ignored(
        "Baton serves text only, and refuses a request with an image or a sound"
    ),
    "--tokenizer= --tokenizer-path=": rules.tokenizer,
    "--tokenizer-mode= --config-format= --model-impl=": ignored(
        "Baton reads the model's config.json, tokenizer.json and chat template"
    ),
    "--chat-template-content-format=": ignored("each template is tried for the form that it takes"),
    "--reasoning-parser-plugin= --tool-parser-plugin=": ignored(
        "no plugin is run; the parser's name must be one that Baton has"
    ),
    "--runner= --task=": _by_value(
        refused("Baton only generates text"), **_each("auto generate", _DEFAULT)
    ),
    "--logprobs-mode=": _by_value(
        refused("logprobs are always the model's own, before any penalty or temperature"),
        raw_logprobs=_DEFAULT,
    ),
    "--max-logprobs=": ignored("a request may ask for up to 20 logprobs, and more are refused"),
    "--structured-outputs-config=": rules.structured_outputs,
    "--allowed-methods= --allowed-headers=": _by_value(
        refused("have a proxy in front of the router do that"), **_each('["*"]', _DEFAULT)
    ),
    "--seed= --random-seed=": ignored("only a request's own seed makes its reply repeatable"),
    # These are only tuning.
    "--attention-backend= --prefill-attention-backend= --decode-attention-backend= "
    "--attention-config= -ac= --kernel-config= --moe-backend= --moe-runner-backend= "
    "--linear-backend= --mamba-backend= --gdn-prefill-backend= --sampling-backend= "
    "--dsa-prefill-backend= --dsa-decode-backend= --disable-flashinfer-autotune "
    "--nsa-prefill-backend= --nsa-decode-backend= --fp8-gemm-backend= --fp4-gemm-backend= "
    "--enable-flashinfer-autotune --enable-flashinfer-allreduce-fusion --disable-cascade-attn "
    "--disable-shared-experts-fusion": ignored("Baton has its own kernels"),
    "--enforce-eager --compilation-config= -cc= -O= --optimization-level= --performance-mode= "
    "--cudagraph-capture-sizes=+ --max-cudagraph-capture-size= --cuda-graph-bs=+ "
    "--cuda-graph-max-bs= --disable-cuda-graph --enable-torch-compile --torch-compile-max-bs= "
    "--skip-server-warmup": ignored("Baton chooses its own CUDA graphs, and compiles no model"),
    "--grammar-backend= --guided-decoding-backend=": ignored("grammars always use llguidance"),
    "--enable-expert-parallel -ep --ep= --ep-size= --expert-parallel-size= --enable-eplb "
    "--eplb-config= --all2all-backend= --moe-a2a-backend= --deepep-mode= --moe-dense-tp-size= "
    "--enable-dp-attention --enable-dp-lm-head --enable-dbo --decode-context-parallel-size= -dcp= "
    "--load-balance-method= --distributed-executor-backend= --disable-custom-all-reduce "
    "--data-parallel-backend= --enable-nsa-prefill-context-parallel --ep-num-redundant-experts= "
    "--enable-p2p-check --enable-symm-mem --dist-timeout=": ignored(
        "a worker's ranks always split the model by tensor parallelism"
    ),
    "--speculative-draft-model-path= --speculative-draft-model= --speculative-num-steps= "
    "--speculative-eagle-topk= --speculative-num-draft-tokens= --speculative-attention-mode= "
    "--enable-multi-layer-eagle --spec-method= --spec-model= --spec-tokens=": ignored(
        "drafts change only the speed; see --speculative"
    ),
    "--swap-space= --kv-offloading-size= --kv-offloading-backend= --enable-hierarchical-cache "
    "--hicache-ratio= --hicache-size= --hicache-write-policy= --hicache-io-backend= "
    "--hicache-mem-layout=": ignored("the host's cache is sized by --host-cache-tokens"),
    "--kv-cache-memory-bytes= --num-gpu-blocks-override= --swa-full-tokens-ratio= "
    "--disable-hybrid-kv-cache-manager --disable-hybrid-swa-memory --mamba-cache-mode= "
    "--mamba-cache-dtype= --mamba-ssm-cache-dtype= --mamba-ssm-dtype= --mamba-full-memory-ratio= "
    "--mamba-scheduler-strategy= --max-mamba-cache-size= --prefix-caching-hash-algo=": ignored(
        "all state has one pool, which --kv-cache-tokens sizes"
    ),
    "--max-prefill-tokens= --long-prefill-token-threshold= --schedule-conservativeness= "
    "--stream-interval= --api-server-count= -asc= --tokenizer-worker-num= --sleep-on-idle "
    "--max-parallel-loading-workers= --ignore-patterns=+ --model-loader-extra-config= "
    "--safetensors-load-strategy=": ignored("it is only tuning"),
    "--disable-log-requests --enable-log-requests --log-requests --log-requests-level= "
    "--disable-log-stats --disable-uvicorn-access-log --uvicorn-log-level= --log-level-http= "
    "--enable-log-outputs --disable-access-log-for-endpoints= "
    "--max-log-len= --decode-log-interval= --show-time-cost --collect-detailed-traces=+": ignored(
        "--log-level decides what is logged, which is never a prompt"
    ),
    # Ignoring these would change results or safety.
    "-pp= --pp= --pp-size= --pipeline-parallel-size=": _by_value(
        refused("there is no pipeline parallelism; multiply --tensor-parallel-size by it"),
        **_each("1", _DEFAULT),
    ),
    "--nnodes=": _by_value(_ACROSS_HOSTS, **_each("1", _DEFAULT)),
    "--node-rank=": _by_value(_ACROSS_HOSTS, **_each("0", _DEFAULT)),
    "--dist-init-addr= --headless --data-parallel-address= --data-parallel-rpc-port= "
    "--data-parallel-size-local= --data-parallel-start-rank=": _ACROSS_HOSTS,
    "--kv-transfer-config= --disaggregation-mode= --disaggregation-transfer-backend= "
    "--disaggregation-bootstrap-port= --disaggregation-ib-device=": refused(
        "run `baton prefill`, `baton decode` and `baton router`, and see --transport"
    ),
    "--hf-overrides= --json-model-override-args= --rope-scaling= --rope-theta= --hf-config-path= "
    "--disable-sliding-window": refused("make that change in a copy of the model's config.json"),
    "--tokenizer-revision=": refused("--revision chooses the weights and the tokenizer together"),
    "--enable-lora --lora-modules=+ --lora-paths=+ --max-loras= --max-lora-rank=": refused(
        "there are no adapters; merge one into the weights, and serve that"
    ),
    "--is-embedding --convert= --pooler-config=": refused("Baton only generates text"),
    "--cpu-offload-gb=": _by_value(
        refused("weights stay on the device; try --quantization"), **_each("0", _DEFAULT)
    ),
    "--base-gpu-id= --gpu-id-step= --device-ids=+": refused("set CUDA_VISIBLE_DEVICES"),
    "--allow-auto-truncate": refused(
        "a prompt that is too long is refused; shorten it in the client"
    ),
    "--enable-deterministic-inference": refused(
        "a request's seed fixes its noise, but rounding may still vary with the batch"
    ),
    "--logits-processors=+ --enable-custom-logit-processor": refused(
        "use a request's response_format or logit_bias"
    ),
    "--reasoning-config=": refused("use --reasoning-parser"),
    "--enable-force-include-usage": refused("have clients set stream_options.include_usage"),
    "--exclude-tools-when-tool-choice-none": refused("have clients leave the tools out"),
    "--enable-sleep-mode": refused("a worker keeps its memory until it is stopped"),
    "--kv-events-config=": refused("leave it out; Baton's own router knows what each worker has"),
    "--tool-server=": refused("Baton runs no tools; have the client run them"),
    "--admin-api-key=": refused("give that key admin = true in --api-key-file"),
    "--ssl-ca-certs= --ssl-cert-reqs= --ssl-ciphers= --enable-ssl-refresh --middleware= --uds= "
    "--allow-credentials --disable-fastapi-docs": refused(
        "have a proxy in front of the router do that"
    ),
    "--grpc --grpc-mode --skip-tokenizer-init": refused("send token ids to /v1/completions"),
}

BENCH: dict[str, Rule] = {
    "--backend=": _by_value(
        refused("only servers with the OpenAI API are measured; use openai or openai-chat"),
        **_each("vllm openai sglang-oai", _DEFAULT),
        **_each(
            "openai-chat sglang-oai-chat", Meaning({"--endpoint": "/v1/chat/completions"}, rank=-1)
        ),
    ),
    "--dataset-name=": rules.dataset_name,
    "--result-dir=": rules.result_dir,
    "--input-len= --random-input=": same_as("--random-input-len"),
    "--output-len= --random-output=": same_as("--random-output-len"),
    "--num-prompt=": same_as("--num-prompts"),
    "--temperature=": rules.in_body("temperature"),
    "--top-p=": rules.in_body("top_p"),
    "--top-k=": rules.in_body("top_k"),
    "--min-p=": rules.in_body("min_p"),
    "--frequency-penalty=": rules.in_body("frequency_penalty"),
    "--presence-penalty=": rules.in_body("presence_penalty"),
    "--repetition-penalty=": rules.in_body("repetition_penalty"),
    "--logprobs=": rules.in_body("logprobs"),
    "--chat-template-kwargs=": rules.in_body("chat_template_kwargs"),
    "--tokenizer= --tokenizer-mode= --trust-remote-code --skip-tokenizer-init": ignored(
        "the server counts the tokens, so no tokenizer is loaded"
    ),
    "--percentile-metrics=": ignored("every latency is reported"),
    "--label= --metadata=+ --request-id-prefix= --disable-shuffle --no-oversample --no-stream "
    "--skip-chat-template": ignored("it changes nothing that is measured"),
    "--append-result": refused("give --result-filename a path of its own"),
    "--plot-timeline --plot-dataset-stats": refused("use --plot FILE"),
    "--ramp-up-strategy= --ramp-up-start-rps= --ramp-up-end-rps=": refused(
        "give --request-rate several values, or use --phases"
    ),
    "--ready-check-timeout-sec=": _by_value(
        refused("wait for the server's /health first"), **_each("0", _DEFAULT)
    ),
    "--header=+ --insecure": refused("use --api-key, and SSL_CERT_FILE for a private authority"),
    "--use-beam-search --profile --lora-modules=+": refused("leave it out, as Baton has none"),
}
