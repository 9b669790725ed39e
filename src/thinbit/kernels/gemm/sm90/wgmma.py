"""The `mma` function of a mainloop. Its instruction names every accumulator register, so it is written out here."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Instruction:
    """acc (+)= w @ x.T for 64 rows of w. Types have their PTX names."""

    w_type: str
    x_type: str
    w_in_registers: bool
    sparse: bool = False
    x_transposed: bool = False
    """x's rows in shared memory are the K dimension. Only for 16-bit types."""

    def function(self, rows: int) -> str:
        """mma(acc, w, x, accumulate) for w in registers, and mma(acc, w, x, positions, accumulate) otherwise."""
        count, integer, wide = rows // 2, self.w_type == "s8", self.w_type in ("f16", "bf16")
        depth = 16 if wide else 64 if self.sparse else 32
        name = f"wgmma.mma_async{'.sp' * self.sparse}.sync.aligned.m64n{rows}k{depth}"
        types = f"{'s32' if integer else 'f32'}.{self.w_type}.{self.x_type}"
        outputs = [f'"+{"r" if integer else "f"}"(acc[{i}])' for i in range(count)]
        inputs = ['"r"(int(accumulate))', '"l"(x)']
        if self.w_in_registers:
            parameters, w = "const u32 (&w)[4], u64 x", _registers(count + 2, 4)
            inputs += [f'"r"(w[{i}])' for i in range(4)]
        else:
            parameters, w = "u64 w, u64 x, u32 positions", f"%{count + 2}"
            inputs += ['"l"(w)', *(['"r"(positions)'] if self.sparse else [])]
        operands = [_registers(0, count), w, f"%{count + 1}", *([f"%{count + 3}, 0"] if self.sparse else []), "p"]
        operands += [] if integer else ["1, 1"]  # no negation
        operands += ["0"] * (not self.w_in_registers) + [str(int(self.x_transposed))] if wide else []
        text = f"{{ .reg .pred p; setp.ne.b32 p, %{count}, 0; {name}.{types} {', '.join(operands)}; }}"
        return (
            f"DEVICE void mma({'int' if integer else 'float'} (&acc)[{count}], {parameters}, bool accumulate) {{\n"
            f'    asm volatile("{text}" : {", ".join(outputs)} : {", ".join(inputs)});\n}}'
        )


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"
