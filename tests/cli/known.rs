//! The tables of known messages and tracebacks.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use vramsim::Question;
use vramsim::explain::{Explanation, Log};
use vramsim::job::Job;

use crate::support::*;

const HEADER: &str = "Traceback (most recent call last):";
const TORCH_LOAD: &str = "  File \"torch/serialization.py\", line 7, in default_restore_location";

/// PyTorch's error on a GPU of 24 GiB, with the sizes in GiB.
fn pytorch(requested: f64, tensors: f64, unused: f64) -> String {
    format!(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested:.2} GiB. GPU 0 has \
         a total capacity of 24.00 GiB of which 512.00 MiB is free. Including non-PyTorch memory, \
         this process has {:.2} GiB memory in use. Of the allocated memory {tensors:.2} GiB is \
         allocated by PyTorch, and {unused:.2} GiB is reserved by PyTorch but unallocated.",
        tensors + unused + 0.5
    )
}

fn full() -> String {
    pytorch(2.0, 23.0, 0.0)
}

fn answer(log: &str) -> Value {
    let log = Log::read("log", log.as_bytes()).unwrap();
    let answer = Explanation::new(&Job::default(), &[log], &Question::default()).unwrap();
    serde_json::to_value(answer).unwrap()
}

fn table(text: &str, name: &str) -> Vec<Value> {
    list(&toml::from_str::<Value>(text).unwrap()[name]).to_vec()
}

fn messages() -> Vec<Value> {
    table(include_str!("../../src/oom/known/messages.toml"), "message")
}

fn contexts(name: &str) -> Vec<Value> {
    table(include_str!("../../src/oom/known/contexts.toml"), name)
}

fn first_sample(rows: &[Value], id: &Value) -> Option<String> {
    let row = rows.iter().find(|row| row["id"] == *id)?;
    Some(row["signs"][0]["sample"].as_str().unwrap().to_owned())
}

/// Checks that a log is one failure of this row's kind, and gets this row's answer.
fn assert_is_of(row: &Value, sign: &Value, log: &str) {
    let answer = answer(log);
    let [oom] = list(&answer["ooms"]) else { panic!("not one failure in {log}: {answer:#}") };
    assert_eq!(list(&oom["kinds"]).last(), Some(&row["id"]), "{log}");
    assert_eq!(answer["advice"][0]["about"], row["id"], "{log}");
    let text = format!("{} {}", answer["verdict"], answer["next"]);
    // The last words of a verdict are missing if it lacked a number.
    let ending = row["verdict"].as_str().and_then(|it| it.rsplit([']', '}']).next());
    for part in [ending, sign["says"].as_str()].into_iter().flatten() {
        assert!(text.contains(part) && text.len() > 80, "{part}\nis not in {text}");
    }
}

#[test]
fn each_message_of_the_table_gets_its_answer_however_it_is_wrapped() {
    for row in messages() {
        for sign in list(&row["signs"]) {
            let sample = sign["sample"].as_str().unwrap();
            assert_is_of(&row, sign, sample);
            let pieces = sample.lines().flat_map(|line| line.as_bytes().chunks(61));
            let wrapped = pieces.map(|it| format!("10.0.0.2: {}\n", str::from_utf8(it).unwrap()));
            assert_is_of(&row, sign, &wrapped.collect::<String>());
        }
    }
}

#[test]
fn each_context_of_the_table_gets_its_answer() {
    let (messages, outer) = (messages(), contexts("context"));
    for (name, usual) in [("context", full()), ("fragmentation", pytorch(2.0, 15.0, 8.0))] {
        for row in contexts(name) {
            let message = match first_sample(&messages, &row["of"][0]) {
                None if row["only_if"] == "too-large" => pytorch(900.0, 1.0, 0.0),
                other => other.unwrap_or(usual.clone()),
            };
            let frames = first_sample(&outer, &row["within"]).unwrap_or_default();
            for sign in list(&row["signs"]) {
                let end = match sign["sample"].as_str().unwrap() {
                    sample if sample.contains('…') => sample.replace('…', &message),
                    sample if sample.contains(" out of memory. ") => sample.to_owned(),
                    sample => format!("{sample}\n{message}"),
                };
                assert_is_of(&row, sign, &format!("{HEADER}\n{frames}\n{end}\n"));
            }
        }
    }
}

#[test]
fn each_named_remedy_exists_and_is_used() {
    let rows = [messages(), contexts("context"), contexts("fragmentation")].concat();
    let advice = rows.iter().flat_map(|row| list(&row["advice"])).filter_map(Value::as_str);
    let used: BTreeSet<_> = advice.filter(|text| !text.contains(' ')).collect();
    let named: Value = toml::from_str(include_str!("../../src/oom/known/remedies.toml")).unwrap();
    assert_eq!(used, named["remedy"].as_object().unwrap().keys().map(String::as_str).collect());
}

/// Any other wording would be tried at every byte of a log.
#[test]
fn each_wording_begins_with_plain_text() {
    for row in [messages(), contexts("context"), contexts("fragmentation")].concat() {
        for sign in list(&row["signs"]) {
            let wording = sign["wording"].as_str().unwrap();
            let head = wording.split(['{', '*', '[', '/']).next().unwrap();
            assert!(head.contains(char::is_alphanumeric), "{wording}");
        }
    }
}

#[test]
fn a_word_that_is_a_message_only_on_a_line_of_its_own_is_none_in_a_sentence() {
    let log = "Killed 3 idle workers\ntry: load()\nexcept MemoryError:\n    pass\n";
    assert!(Log::read("log", log.as_bytes()).unwrap().is_empty());
}

#[test]
fn only_a_failures_own_traceback_counts() {
    let message = full();
    let kinds_of = |log: String| answer(&log)["ooms"][0]["kinds"].to_string();
    assert_eq!(kinds_of(format!("{TORCH_LOAD}\n{message}")), "[\"torch-load\"]");
    for log in [
        format!("{HEADER}\n{TORCH_LOAD}\nKeyError: 1\n{message}"),
        format!(
            "{HEADER}\n{TORCH_LOAD}\nKeyError: 1\n{HEADER}\n  File \"a.py\", line 1\n{message}"
        ),
        format!("{message}\n{HEADER}\n{TORCH_LOAD}\nKeyError: 1"),
        format!("[rank0]: {HEADER}\n[rank0]: {TORCH_LOAD}\n[rank1]: {message}"),
        format!(
            "  File \"/envs/vllm/lib/python3.12/site-packages/a.py\", line 1, in step\n{message}"
        ),
    ] {
        assert_eq!(kinds_of(log.clone()), "[]", "{log}");
    }
}

#[test]
fn an_error_that_is_logged_before_its_traceback_gets_that_traceback() {
    let answer = answer(&format!("failed: {0}\n{HEADER}\n{TORCH_LOAD}\n{0}", full()));
    assert_has!(answer, {"lead": 0, "advice/0/about": "torch-load"});
}

#[test]
fn an_engine_is_advised_in_its_own_flags_with_the_numbers() {
    let frame = "  File \"/env/vllm/v1/worker/gpu_worker.py\", line 7, in execute_model";
    let outcome = piped(&["explain", "-"], format!("{frame}\n{}", full()).as_bytes());
    outcome.assert_says(
        0,
        "each 0.01 leaves 245.76 MiB more free, and this request was 1.50 GiB short",
    );
    outcome.assert_omits("checkpointing");
    outcome.assert_omits("vramsim.record");
    // Lowering its share would not get back what another process holds.
    let shared = answer(&format!("{frame}\n{}", pytorch(2.0, 9.0, 0.0)));
    assert_eq!(kinds(&shared["advice"])[..2], ["stop-other-processes", "known-remedy"]);
    assert!(!shared["verdict"].as_str().unwrap().contains("KV cache"), "{shared}");
}

#[test]
fn a_specific_message_leads_a_vague_one() {
    let steps = "step 1 of the job, with a loss of 0.5\n".repeat(40);
    let log = format!("CUDA error: out of memory\n{steps}Failed to CUDA calloc 2097152 bytes");
    assert_has!(answer(&log), {"lead": 1, "ooms/1/library": "NCCL", "ooms/1/requested": 2 * MIB});
}

#[test]
fn a_traceback_in_the_log_explains_the_recorded_failure_too() {
    let log = format!("{TORCH_LOAD}\n{}", error_of(LORA));
    let answer = piped(&["explain", "--json", &sample(LORA), "-"], log.as_bytes()).json();
    assert_has!(answer["ooms"][0], {"form": "snapshot", "kinds": ["torch-load"]});
    assert_eq!(kinds(&answer["advice"])[0], "use-settings-to-fit");
}

/// A traceback from its frames, outermost first, as "file function code".
fn traceback(frames: &[&str], message: &str) -> String {
    let frames = frames.iter().map(|frame| {
        let [file, function, code] = frame.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!() };
        format!("  File \"/env/{file}\", line 7, in {function}\n    {code}\n")
    });
    format!("{HEADER}\n{}{message}\n", frames.collect::<String>())
}

/// The row that decides the answer, or nothing for PyTorch's error alone.
fn leading_kind(log: &str) -> String {
    let answer = answer(log);
    let lead = &answer["ooms"][answer["lead"].as_u64().unwrap() as usize];
    list(&lead["kinds"]).last().and_then(Value::as_str).unwrap_or_default().to_owned()
}

#[test]
fn a_line_of_code_counts_only_where_it_failed() {
    let (full, vague) = (&full()[..], "RuntimeError: CUDA error: out of memory");
    let to_gpu = "torch/nn/modules/module.py cuda return self._apply(move)";
    let softmax = "torch/nn/functional.py softmax ret = input.softmax(dim)";
    for (frames, message, kind) in [
        (
            &["a.py f torch.load(path, map_location='cpu').cuda()", to_gpu][..],
            full,
            "loading-weights",
        ),
        (&["a.py f x = torch.load(path).to(device)"], full, ""),
        (&["a.py f step(torch.load(path))", "a.py step y = mlp(x)"], full, ""),
        (&["a.py f step()", "a.py step x = torch.load(path)"], full, "torch-load"),
        (&["a.py f step(torch.empty(9, pin_memory=True))", to_gpu], vague, "cuda-error"),
        (&["a.py f for x in DataLoader(data, pin_memory=True): x.cuda()"], vague, "cuda-error"),
        (&["a.py f p = F.softmax(scores, -1)", softmax], full, "eager-attention"),
        (&["a.py f mlp(softmax(scores))", "a.py mlp y = up(x)", "a.py up x @ w"], full, ""),
    ] {
        let log = traceback(frames, message);
        assert_eq!(leading_kind(&log), kind, "{log}");
    }
}

#[test]
fn attention_and_logits_are_blamed_only_for_a_large_request() {
    let (generate, head) =
        ("transformers/generation/utils.py f x", "a.py f logits = self.lm_head(x)");
    for (frames, if_small, if_large) in [
        (&["a.py f y = F.scaled_dot_product_attention("][..], "", "attention-fallback"),
        (&["a.py eager_attention_forward x"], "", "eager-attention"),
        (&[head], "", "loss-logits"),
        (&[generate, head], "generation", "generation-logits"),
    ] {
        let kinds = [0.02, 2.0].map(|it| leading_kind(&traceback(frames, &pytorch(it, 23.0, 0.0))));
        assert_eq!(kinds, [if_small, if_large]);
    }
}

#[test]
fn the_weights_are_said_not_to_fit_only_if_they_fill_the_gpu() {
    for engine in ["vllm/model_executor", "sglang/srt", "text_generation_server/get_model"] {
        let frame = format!("{engine}/a.py create_weights x");
        for (tensors, unused, blames_weights, first) in [
            (23.0, 0.0, true, "known-remedy"),
            (21.2, 1.8, false, "known-remedy"),
            (15.0, 8.0, false, "set-expandable"),
        ] {
            let answer = answer(&traceback(&[&frame], &pytorch(2.0, tensors, unused)));
            let verdict = answer["verdict"].as_str().unwrap();
            assert_eq!(verdict.contains("alone do not fit"), blames_weights, "{verdict}");
            assert_eq!(kinds(&answer["advice"])[0], first, "{verdict}");
        }
    }
}

#[test]
fn a_share_that_is_high_already_is_not_to_be_raised() {
    for (setting, is_advised) in [
        ("non-default args: {'gpu_memory_utilization': 0.98}", false),
        ("vllm serve a --gpu-memory-utilization 1", false),
        ("Namespace(gpu_memory_utilization=0.95, seed=0)", false),
        ("Namespace(gpu_memory_utilization=0.8, seed=0)", true),
        ("starting", true),
    ] {
        let error = "ValueError: No available memory for the cache blocks.";
        let answer = answer(&format!("(APIServer pid=1) {setting}\n(EngineCore pid=2) {error}"));
        assert_eq!(answer["next"].to_string().contains("Raise --gpu"), is_advised, "{setting}");
    }
}

#[test]
fn words_that_only_look_like_a_shortage_are_none() {
    for log in [
        "slurmstepd: error: *** JOB 7 CANCELLED AT 10:00 DUE TO TIME LIMIT ***\nKilled".to_owned(),
        "{\"OOMKilled\": false,\n\"ExitCode\": 137}".to_owned(),
        "Error while creating shared memory segment /dev/shm/nccl-a (size 9), error: Permission denied"
            .to_owned(),
        "if 'CUDA out of memory' in str(error):".to_owned(),
        traceback(&["a.py f if text.startswith('CUDA out of memory'):"], "KeyError: 'x'"),
        traceback(&["a.py f retry(on='CUDA error: out of memory')"], "KeyError: 'x'"),
    ] {
        assert!(Log::read("log", log.as_bytes()).unwrap().is_empty(), "{log}");
    }
    // A job can lose a worker, and then hang until its time is up.
    assert_eq!(leading_kind("Killed\nJOB 7 CANCELLED AT 10:00 DUE TO TIME LIMIT"), "killed");
}

#[test]
fn what_ended_the_job_leads() {
    let (full, steps) = (full(), "epoch 1 step 100 loss 0.3\n".repeat(20));
    let noise = "frame #3: c10::Error in libc10.so\n".repeat(300);
    let pinned = "ggml_cuda_host_malloc: failed to allocate 9.00 MiB of pinned memory";
    for (log, kind) in [
        (format!("{full}\n{steps}Detected 1 oom_kill event in StepId=7.batch"), "slurm"),
        (format!("{full}\n{steps}Killed"), "killed"),
        (format!("{steps}{full}\n{noise}Killed"), ""),
        (format!("{full}\n{steps}KV cache pool is full. Retract requests."), ""),
        ("KV cache pool is full. Retract requests.\nKilled".to_owned(), "killed"),
        (format!("{pinned}\nfailed to allocate compute buffers"), "llama-cpp-compute-buffer"),
    ] {
        assert_eq!(leading_kind(&log), kind, "{log}");
    }
}

#[test]
fn warnings_do_not_keep_an_error_from_being_read() {
    let warning = "Request 4 is preempted because there is not enough KV cache space.\n";
    let answer = answer(&(warning.repeat(40_000) + &full()));
    assert_has!(answer, {"lead": 10_000, "ooms/10000/line": 40_001, "ooms/10000/cause": "full"});
    assert_has!(answer["caveats"][0], {"kind": "too-many-warnings", "line": 10_000});
}

#[test]
fn warnings_about_the_gpu_and_the_host_keep_their_own_sizes() {
    let warning =
        |name, mib| format!("({name}_bfc) ran out of memory trying to allocate {mib}MiB\n");
    let answer = answer(&(warning("GPU_0", 2) + &warning("gpu_host", 4)));
    assert_has!(answer["ooms"][0], {"resource": "gpu", "requested": 2 * MIB});
    assert_has!(answer["ooms"][1], {"resource": "pinned-memory", "requested": 4 * MIB});
}

#[test]
fn a_flag_keeps_its_brackets() {
    assert_says(&answer("TERM_MEMLIMIT")["next"][0], "-R 'rusage[mem=SIZE]'");
}

/// The corpus says in prose what is right, so each case has here the words that show it.
#[test]
#[ignore = "needs the pasted errors in VRAMSIM_CORPUS"]
fn each_pasted_error_of_the_corpus_gets_its_answer() {
    let wanted = BTreeMap::from([
        ("vllm-v1-oom-while-serving", "Next: Lower --gpu-memory-utilization"),
        ("vllm-oom-loading-weights", "weights, which alone do not fit"),
        ("tgi-oom-in-prefill-router-line", "Next: Make a batch smaller: lower --max-batch-prefill"),
        ("sglang-oom-in-extend", "Next: Lower --mem-fraction-static"),
        ("vllm-v1-kv-cache-below-one-request", "Next: Set --max-model-len 22528"),
        ("vllm-free-memory-below-utilization", "because of other processes: 19.00 GiB"),
        ("vllm-no-memory-for-cache-blocks", "Next: Raise --gpu-memory-utilization"),
        ("tgi-warm-up-budget", "Next: Lower --max-batch-prefill-tokens"),
        ("pin-memory-thread", "Next: Set pin_memory=False"),
        ("exabyte-in-all-gather-object", "The ranks are probably out of step"),
        ("eager-attention-scores", "Next: Use a fused kernel"),
        ("evaluation-logits-pile-up", "Next: Pass preprocess_logits_for_metrics"),
        ("nvml-assert-in-backward", "NVML is restricted"),
        ("nccl-calloc-as-last-error", "NCCL could not get 10.00 MiB"),
        ("nccl-cuda-failure-2", "Next: Call torch.cuda.empty_cache()"),
        ("expandable-is-already-enabled", "Next: Expandable segments are on already"),
        ("request-exceeds-the-segment-reserve", "raise expandable_segments_reserve"),
        ("preemptively-rejected", "Next: Raise per_process_memory_fraction"),
        ("expandable-address-space-exhausted", "ran out of virtual addresses"),
        ("key-throw-on-cudamalloc-oom", "2.12"),
        ("key-pinned-free-catch-all", "2.12"),
        ("key-pinned-max-round-threshold", "2.13"),
        ("key-expandable-segments-reserve", "2.15"),
        ("npu-variable", "torch_npu"),
        ("set-allocator-settings-call", "accepts"),
        ("pasted-error-with-equals", "max_split_size_mb:640"),
        ("npu-oom-is-told-the-cuda-variable", "Next: Set PYTORCH_NPU_ALLOC_CONF"),
        ("jax-resource-exhausted", "ran out of GPU memory: a request for 6.00 GiB"),
        ("rmm-pool-size-exceeded", "Next: Raise maximum_pool_size"),
        ("llama-cpp-cuda-buffer", "18.00 GiB of the model's weights"),
        ("onnxruntime-arena", "could not get 3.00 GiB of memory"),
        ("ctranslate2-faster-whisper", "Next: Load the model with compute_type int8"),
        ("slurm-oom-kill-new-wording", "Next: Ask Slurm for more"),
        ("triton-shared-memory", "needs 144.00 KiB of on-chip shared memory"),
        ("windows-page-file-localised", "Next: Enlarge the page file"),
        ("dataloader-bus-error", "Next: Give the container more: --shm-size"),
    ]);
    let path = std::env::var("VRAMSIM_CORPUS").unwrap() + "/inputs/pasted.jsonl";
    let cases = std::fs::read_to_string(path).unwrap();
    assert_eq!(cases.lines().count(), wanted.len());
    for line in cases.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let [name, command, text] =
            ["name", "command", "text"].map(|it| case[it].as_str().unwrap());
        let outcome = vramsim(&[command, text]);
        outcome.assert_says(outcome.status.min(1), wanted[name]);
    }
}
