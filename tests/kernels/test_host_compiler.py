"""Finding a C compiler, doing without one, and the threads that the CPU's kernels run on."""

import importlib.util
import os
import pickle
import shlex
import shutil
import sys

import pytest
import torch
from cpu_cases import needs_compiler
from support import python

import thinbit
from thinbit.kernels.jit import host

GENERATE = """
import torch, thinbit, warnings
from families import build
warnings.simplefilter("ignore")
torch.manual_seed(0)
model = build("llama3")
plan = thinbit.quantize(model, "int8")
generator = thinbit.Generator(model)
tokens = generator.generate([1, 2, 3], 8, stop_tokens=())
"""


@pytest.mark.parametrize(
    ("setting", "advice"), [({"CC": "", "PATH": ""}, "pip install ziglang"), ({"CC": "false"}, "false cannot compile")]
)
@needs_compiler
def test_without_a_working_compiler_torchs_kernels_run_and_the_plan_says_what_to_install(setting, advice):
    code = f"import sys; sys.modules['ziglang'] = None{GENERATE}"
    code += "print(plan['lm_head'].kernels[0][1], generator.loop, plan['lm_head'].reason, *generator.notes)"
    output = python(code, env=os.environ | setting)
    assert output.startswith("cpu_int8 Llama ") and output.count(advice) == 2


@needs_compiler
def test_a_compiler_without_the_newest_instructions_gets_older_ones_and_a_removed_one_is_missed(tmp_path):
    if len(isas := host.available_isas()) < 2:
        pytest.skip("needs a CPU with two instruction sets")
    newest = ({*isas[0].flags} - {*isas[1].flags}).pop()
    compiler = tmp_path / "old-cc"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *{newest}*) exit 1;; esac\nexec {shlex.join(host.compiler(isas[1]))} "$@"'
    )
    compiler.chmod(0o755)
    code = "from thinbit.kernels.jit import host; print(host.isa().name, host.missing_tool())"
    assert python(code, env=os.environ | {"CC": str(compiler)}).split() == [isas[1].name, "None"]
    compiler.unlink()
    assert "old-cc was not found" in python(code, env=os.environ | {"CC": str(compiler)})


@needs_compiler
def test_a_child_that_is_forked_before_any_kernel_is_imported_generates():
    code = """
import os, signal, torch, thinbit, transformers
torch.set_num_threads(2)
sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).eval()
torch.randn(1 << 20).cos()
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(len(thinbit.Generator(model).generate([5] * 600, 2, stop_tokens=())) != 602)
print(os.waitpid(child, 0)[1])
"""
    assert python(code).strip() == "0"


@needs_compiler
def test_a_pickled_layer_is_laid_out_for_the_kernels_of_the_machine_that_opens_it(monkeypatch):
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(2, 64)
    thinbit.quantize(model, "int4:g32")
    content, expected = pickle.dumps(model), model(x)
    monkeypatch.setattr(host, "missing_tool", lambda: "needs a C compiler")
    opened = pickle.loads(content)
    assert (model[0].header.layout, "simd" in repr(opened)) == ("panels", False)
    torch.testing.assert_close(opened(x), expected, atol=0.03, rtol=0)


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("THINBIT_CPU_ISA", "sse2")
    with pytest.raises(host.ThinbitError, match=r"THINBIT_CPU_ISA: got 'sse2'\. This CPU has .*none"):
        host.isa.__wrapped__()


@needs_compiler
def test_a_forked_child_generates_the_same_tokens_and_ctrl_c_leaves_the_generator_usable():
    code = f"""
import os, signal, torch
torch.set_num_threads(2)
{GENERATE}
long = [5] * 150
expected = generator.generate(long, 8, stop_tokens=())
if (child := os.fork()) == 0:
    signal.alarm(20)
    os._exit(thinbit.Generator(model).generate(long, 8, stop_tokens=()) != expected)
assert os.waitpid(child, 0)[1] == 0

signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in (0.001, 0.003, 0.01, 0.03):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay, 2)  # it repeats, since Python drops one that lands in a finalizer
        for length in range(1, 10**6):
            generator.generate([5] * (length % 100 + 1), 20, stop_tokens=())
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(generator.generate(long, 8, stop_tokens=()) == expected)
"""
    assert python(code).split() == ["True"] * 4


def arm_compiler():
    if shutil.which("aarch64-linux-gnu-gcc"):
        return ["aarch64-linux-gnu-gcc"]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-gnu"]
    pytest.skip("needs aarch64-linux-gnu-gcc or ziglang")


def test_the_gemm_cross_compiles_for_neon():
    constants = {"BITS": 4, "EXPONENT_BITS": 0, "UNSIGNED": 1, "ZERO_POINT": 1, "SCALE": 1, "OPERAND": 1}
    binary = host.build("gemm/cpu/quantized.c", constants, host.ISAS["neon"], arm_compiler())
    assert binary[:4] == b"\x7fELF" and binary[18] == 183  # EM_AARCH64
