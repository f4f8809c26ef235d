"""Which failure a log ends with, what is blamed for it, and whether the advice suits the program."""

import pytest

import calc
from calc.advice import explain
from calc.advice.diagnosis.failure import ONLY_INFER
from tests.advice import messages
from tests.advice.wordings import WORDINGS


def advice_for(text):
    return " ".join(explain(text).advice)


@pytest.mark.parametrize(("text", "program", "cause", "requested"), WORDINGS, ids=range(len(WORDINGS)))
def test_each_programs_wording_is_read(text, program, cause, requested):
    diagnosis = explain(text)
    assert (diagnosis.program, diagnosis.cause, diagnosis.figures.get("requested")) == (program, cause, requested)


@pytest.mark.parametrize(("text", "program", "cause", "requested"), WORDINGS, ids=range(len(WORDINGS)))
def test_advice_suits_the_program(text, program, cause, requested):
    advice = advice_for(text).lower()
    assert advice
    assert program not in ONLY_INFER or not any(word in advice for word in ("gradient", "checkpoint", "dataloader"))
    assert program == "jax" or not any(word in advice for word in ("jax", "xla_python"))
    assert program != "mps" or "nvidia-smi" not in advice
    assert cause not in ("not memory", "shared memory") or "lower the batch" not in advice


def test_pytorch_is_told_to_accumulate_gradients_only_where_it_trains():
    assert "accumulate gradients" in advice_for(f"    loss.backward()\n{messages.CURRENT}")
    assert "gradient" not in advice_for(f'File "/lib/transformers/generation/utils.py"\n{messages.CURRENT}')
    assert "max_num_seqs" in advice_for(f"(EngineCore_DP0 pid=7) {messages.CURRENT}")
    assert "max_num_seqs" not in advice_for(f"vllm.engine started\n    loss.backward()\n{messages.CURRENT}")
    assert "max_num_seqs" not in advice_for(f"vllm 0.9.1\ntorch 2.7.0\n{messages.CURRENT}")


def pytorch(requested, free, allocated, idle, others=0.0, outside=0.5):
    """In GiB, on a card that they fill."""
    own = allocated + idle + outside
    listed = f"Process 7 has {others:.2f} GiB memory in use. " * bool(others)
    return (
        f"CUDA out of memory. Tried to allocate {requested:.2f} GiB. GPU 0 has a total capacity of "
        f"{own + others + free:.2f} GiB of which {free:.2f} GiB is free. {listed}Including non-PyTorch memory, this "
        f"process has {own:.2f} GiB memory in use. Of the allocated memory {allocated:.2f} GiB is allocated by "
        f"PyTorch, and {idle:.2f} GiB is reserved by PyTorch but unallocated."
    )


@pytest.mark.parametrize(
    ("figures", "causes"),
    [
        ((2, 1, 70, 0.5), ("too large",)),
        ((2, 1, 72, 3), ("too large", "fragmentation")),  # the next request would fail
        ((2, 1, 70, 7), ("fragmentation",)),
        ((2, 1, 50, 25), ("fragmentation",)),
        ((2, 1, 72, 0.1, 3), ("too large", "another process")),
        ((20, 1, 56, 0.1, 20), ("another process", "too large")),
        ((2, 1, 40, 12, 25), ("another process", "fragmentation")),
        ((2, 1, 30, 9, 12, 25), ("another library", "another process", "fragmentation")),
        ((6, 1, 68, 4, 3), ("too large", "fragmentation", "another process")),  # only together
        ((30, 1, 55, 10, 10), ("too large",)),  # large, but to no avail
        ((0.02, 0.02, 22, 0), ("too large",)),  # the driver keeps a full card's last few MiB
    ],
)
def test_whatever_would_have_let_the_request_through_is_named(figures, causes):
    diagnosis = explain(pytorch(*figures))
    advice = " ".join(diagnosis.advice)
    assert (diagnosis.cause, diagnosis.causes) == (causes[0], causes)
    assert ("expandable_segments" in advice) == ("fragmentation" in causes)
    assert ("CUDA_VISIBLE_DEVICES" in advice) == ("another process" in causes)


def test_a_process_that_the_message_does_not_list_is_only_a_guess():
    diagnosis = explain(messages.EARLY.replace("9.61 GiB", "1.20 GiB"))
    assert "probably" in diagnosis.headline
    assert diagnosis.notes[0].guess
    assert "others" not in diagnosis.figures
    assert explain(messages.EARLY.replace("9.61 GiB", "9.10 GiB")).cause == "too large"  # a large context would do that


BARE = "RuntimeError: CUDA error: out of memory"
INDEX = "thread: [1,0,0] Assertion `srcIndex < srcSelectDimSize` failed."


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ((messages.MIDDLE, messages.SHARED), "another process"),
        ((messages.SHARED, messages.MIDDLE), "fragmentation"),
        ((messages.SHARED, messages.EARLY), "too large"),
        ((messages.CURRENT, "Killed"), "host memory"),
        ((messages.CURRENT, "step 20: loss 0.4", "worker was Killed"), "host memory"),
        ((messages.CURRENT, messages.HOST), "host memory"),
        ((messages.HOST, messages.CURRENT), "too large"),
        ((messages.CURRENT, "OSError: [Errno 28] No space left on device"), "disk"),
        (("wandb: No space left on device", BARE), "gpu memory"),
        (("Killed", "$ python train.py", BARE), "gpu memory"),
        ((messages.MIDDLE, "During handling of the above exception", BARE), "fragmentation"),
        ((messages.MIDDLE, "Epoch 3", BARE), "gpu memory"),
        ((messages.MIDDLE, messages.TENSORFLOW_WARNING), "fragmentation"),
        ((messages.MIDDLE, "Sending process 9 closing signal SIGTERM", "exiting via SIGKILL"), "fragmentation"),
        ((messages.MIDDLE, "srun: task 0: Exited with exit code 1", "srun: task 1: Killed"), "fragmentation"),
        ((INDEX, messages.MIDDLE), "fragmentation"),
        ((messages.MIDDLE, INDEX, BARE), "not memory"),
        (("*** JOB 7 ON n1 CANCELLED DUE TO TIME LIMIT ***", "task 0: Killed"), "not memory"),
        (('"OOMKilled": false,', '"ExitCode": 137,'), "not memory"),
    ],
    ids=range(19),
)  # fmt: skip
def test_the_last_failure_counts_unless_it_echoes_another(lines, cause):
    assert explain("\n".join(lines)).cause == cause


def test_a_size_does_not_run_into_the_next_lines_number():
    assert explain(f"{messages.ONNXRUNTIME}\n12 of 40 files done\n{'=' * 300}") == explain(messages.ONNXRUNTIME)
    assert explain("failed to allocate CUDA0 buffer of size 4096\n0.01.123.456 E failed").figures["requested"] == 4096


@pytest.mark.parametrize(
    "text",
    [
        "The command '/bin/sh -c make' returned a non-zero code: 137",
        'process "/bin/sh -c make" did not complete successfully: exit code: 137',
        "Error: Process completed with exit code 137.",
        "Exited (137) 2 minutes ago",
        "Command 'fit' returned non-zero exit status 137.",
        "Command 'fit' died with <Signals.SIGKILL: 9>.",
        "command terminated with exit code 137",
        "make: *** [Makefile:4: train] Error 137",
        "Container exited with a non-zero exit code 137",
        "Task exited with return code -9",
        '{"exitCode": 137}',
        "Exit status : 137",
        "rc=137",
        "terminated with 137",
        "script returned 137",
        "Main process exited, code=killed, status=9/KILL",
        "Command terminated by signal 9",
        "Reason: OOMKilled",
        "Out of memory: Killed process 4242 (python) total-vm:91234567kB",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch",
        "7.batch  OUT_OF_MEMORY  0:125",
        "DataLoader worker (pid 88) is killed by signal: Killed.",
        "llama runner process has terminated: signal: killed",
        "[1]    4242 killed     python train.py",
        "Task was killed due to the node running low on memory.",
    ],
)
def test_a_kill_in_any_wording_is_the_hosts_memory(text):
    assert explain(text).cause == "host memory"


@pytest.mark.parametrize(
    "text",
    [
        'File "errors.py", line 137, in exit',
        "exit code 1370",
        "validation error: 137.25",
        "mean error -9",
        "episode return: 137",
        "the query returned 137 rows",
        '"OOMKilled": false, "ExitCode": 0',
        "StatusCode.RESOURCE_EXHAUSTED: Received message larger than max",
        "ImportError: cannot allocate memory in static TLS block",
    ],
)
def test_other_text_is_no_failure(text):
    assert explain(text).cause == "unknown"


@pytest.mark.parametrize("line", ["step ok\n", "ERROR the engine is dead\n"])
def test_an_error_is_found_before_megabytes_of_log(line):
    message = pytorch(2, 1, 70, 0.5)
    assert explain(message + "\n" + line * (3_000_000 // len(line))).figures == explain(message).figures


def test_a_cap_is_seen_through_the_rounding_of_its_figures():
    message = (
        "CUDA out of memory. Tried to allocate 4.00 MiB. GPU 0 has a total capacity of 23.55 GiB of which 11.20 GiB is "
        "free. 11.78 GiB allowed; Of the allocated memory 11.74 GiB is allocated by PyTorch, and 20.00 MiB is reserved "
        "by PyTorch but unallocated."
    )
    assert explain(message).cause == "capped"


@pytest.mark.parametrize(("back_end", "tool"), [("CUDA", "nvidia-smi"), ("HIP", "amd-smi"), ("XPU", "xpu-smi")])
def test_the_advice_names_the_tools_of_the_cards_maker(back_end, tool):
    advice = " ".join(explain(pytorch(2, 1, 40, 1, 35).replace("CUDA out of", f"{back_end} out of")).advice)
    assert [each for each in ("nvidia-smi", "amd-smi", "xpu-smi") if each in advice] == [tool]


def test_a_server_is_never_told_to_take_more_of_a_card_that_another_process_holds():
    message = (
        "Free memory on device (9.0/23.55 GiB) on startup is less than desired GPU memory utilization (0.9, 21.2 GiB)"
    )
    diagnosis = explain(message, calc.load("qwen3_8b"), calc.Scenario(loop="vllm", gpu="rtx-4090"))
    assert diagnosis.advice == explain(message).advice
    assert "Beside what else holds the card, it does not fit." in [note.text for note in diagnosis.notes]
