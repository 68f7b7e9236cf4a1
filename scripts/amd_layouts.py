"""Compares the lane layouts of MFMA and WMMA with those of AMD's matrix instruction calculator.

It takes a checkout of ROCm/amd_matrix_instruction_calculator, which needs the package `tabulate`.
"""

import argparse
import csv
import re
import subprocess
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from stridewise.core.dtypes import F16
from stridewise.passes.targets.gpu.matrix_units import MMA_K, MatrixUnit, matrix_unit
from stridewise.passes.targets.rocm.targets import _GPUS, rocm_target

# This maps a lane and a place in its registers to a position and k, or to a row and a column.
Layout = dict[tuple[int, int], tuple[int, int]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    tool = parser.parse_args().checkout / "matrix_calculator.py"
    if not tool.is_file():
        parser.error(f"there is no {tool}")
    print("| Target | Instruction | Elements | Verdict |\n" + "| --- " * 4 + "|")
    faults, compared = [], 0
    for target in map(rocm_target, _GPUS):
        if f"'{target.arch}'" not in tool.read_text():
            print(f"| {target.arch} | | 0 | The calculator does not cover it |")
            continue
        listed = ask(tool, "-a", target.arch, "-L")
        for dtype in target.matrix_types:
            unit, short = matrix_unit(target, dtype), "f16" if dtype == F16 else "bf16"
            (name,) = re.findall(rf"v_{unit.name[:4]}_f32_16x16x16_?{short}(?:_1k)?\b", listed)
            theirs = {m: published(tool, target.arch, name, unit.lanes, m) for m in "ABCD"}
            ours = {matrix: declared(unit, matrix) for matrix in theirs}
            found = [f"{target.arch}, {name}: {fault}" for fault in differences(ours, theirs)]
            verdict = "Identical" if ours == theirs else "K is in another order in both A and B"
            count = sum(map(len, theirs.values()))
            print(f"| {target.arch} | {name} | {count} | {'WRONG' if found else verdict} |")
            faults, compared = faults + found, compared + count
    print("", *faults, sep="\n")
    raise SystemExit(bool(faults) or not compared)


def ask(tool: Path, *words: str) -> str:
    done = subprocess.run([sys.executable, tool, *words], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"the calculator failed on {' '.join(words)}:\n{done.stderr}")
    return done.stdout


def published(tool: Path, arch: str, instruction: str, lanes: int, matrix: str) -> Layout:
    width = ["-w", str(lanes)] if "wmma" in instruction else []
    table = ask(tool, "-a", arch, "-i", instruction, f"-{matrix}", "-M", "--csv", *width)
    header, *rows = csv.reader(table[table.index("lane,") :].strip().splitlines())
    # A vector's elements fill the registers in turn, and each from its low bits.
    order = sorted(header[1:], key=numbers_in)
    layout = {}
    for lane, *cells in rows:
        for register, cell in zip(header[1:], cells, strict=True):
            row, column = numbers_in(cell)
            element = (column, row) if matrix == "B" else (row, column)
            layout[int(lane), order.index(register)] = element
    return layout


def numbers_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def declared(unit: MatrixUnit, matrix: str) -> Layout:
    def elements(lane: int) -> list[tuple[int, int]]:
        if matrix in "AB":
            return unit.operand("AB".index(matrix), lane)
        return list(product(unit.held(0, lane), unit.held(1, lane)))

    return {(lane, n): each for lane in range(unit.lanes) for n, each in enumerate(elements(lane))}


def differences(ours: dict[str, Layout], theirs: dict[str, Layout]) -> Iterator[str]:
    """Yields each fault. One permutation of K in both operands is none, since K is summed over."""
    renamed = set()
    for matrix, layout in theirs.items():
        if layout.keys() != ours[matrix].keys():
            yield f"{matrix} has other lanes or registers"
            continue
        for (lane, place), element in layout.items():
            mine = ours[matrix][lane, place]
            if matrix in "AB":
                renamed.add((mine[1], element[1]))
            if mine[0] != element[0] or (matrix in "CD" and mine != element):
                yield f"{matrix}, lane {lane}, element {place}: we say {mine}, and AMD {element}"
    if any(sorted(pair[side] for pair in renamed) != list(range(MMA_K)) for side in (0, 1)):
        yield "no one permutation of K fits both A and B"


if __name__ == "__main__":
    main()
