"""Damages files at random, and reads them as a user would. Only our own errors may come out."""

import warnings
import zipfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import stridewise as sw
from stridewise.formats.bundle import read_artifact, read_index, read_source
from stridewise.formats.tuning_file import read_tunings
from stridewise.runtime_bench.profiles import exports
from stridewise.runtime_bench.profiles.comparison import compare
from stridewise.runtime_bench.tuning.tasks import bundled_tasks
from stridewise.runtime_bench.workloads.reading import read_workload
from stridewise.tui.open_profile import OpenProfile

TESTS = Path(__file__).parents[1]
WORDS = b'0 -1 1e9 99999999999 nan 0.5 null [] {} "" true , ; \' " \\ \n x -g -F'.split(b" ")
WORKLOADS = (
    b"MIOpenDriver convfp16 -n 2 -c 4 -H 6 -W 6 -k 4 -p 1 -q 1 -u 2 -g 2 -m trans -I NHWC -F 0\n"
    b"conv --spatial_dim 3 --in_d 4 -z same -l 2\nbnorm -n 2 -m 1 -F 2\ngemm -b 2 -u 1\n"
    b"layernorm -X 2x3x4 -o 1 -e 1e-5\n",
    b'--deconv --dt=bf16 --stag=axb g2mb4ic64ih56oc64oh56kh3sh1ph1dh0n"name*3"\nic3id8oc4kd3\n',
    b"onednn_verbose,v1,primitive,exec,cpu,convolution,jit:avx2,forward_training,src:f32::blocked"
    b":acdb::f0 wei:f32::blocked:ABcd8b8a::f0 bia:undef::undef::: dst:f32::blocked:acdb::f0,,"
    b"alg:convolution_direct,mb2_ic8oc8_ih6oh6kh3sh1dh0ph1_iw6ow6kw3sw1dw0pw1,0.01\n",
    b"op,n,c,k,h,kernel,stride,padding,layout,tables,ads,length,count\n"
    b'conv,2,4,4,8,3x1,"(2, 1)",same,NHWC,,,,3\nreorder,2,,,,,,,,3,4,5,1\n',
)


def mutated(random, data):
    at = random.randrange(len(data))
    digits = [n for n in range(at, min(at + 200, len(data))) if data[n : n + 1].isdigit()] or [at]
    return random.choice(
        [
            data[:at],
            data[:at] + random.randbytes(1) + data[at + 1 :],
            data[:at] + data[at + random.randint(1, 20) :],
            data[:at] + random.choice(WORDS) + data[at:],
            *[data[: digits[0]] + random.choice(WORDS) + data[digits[0] + 1 :]] * 3,
        ]
    )


def overwritten(random, data):
    """For SQLite, which would notice a change of length at once."""
    at = random.choice([n for n in random.sample(range(len(data)), 300) if data[n]] or [0])
    return random.choice([data[:at], *[data[:at] + random.randbytes(1) + data[at + 1 :]] * 9])


def with_bad_json(random, data):
    """A sound zip file, so that the damage gets past its checksums."""
    with zipfile.ZipFile(BytesIO(data)) as old, zipfile.ZipFile(result := BytesIO(), "w") as new:
        chosen = random.choice([name for name in old.namelist() if name.endswith(".json")])
        for name in old.namelist():
            content = old.read(name)
            head = mutated(random, content[:3000]) if name == chosen else content[:3000]
            new.writestr(name, head + content[3000:])
    return result.getvalue()


def read_profile(path):
    OpenProfile(path)
    profile = sw.Profile.load(path)
    str(profile), exports.as_json(profile), exports.as_csv(profile), exports.as_trace(profile)
    compare(profile, profile)


def read_bundle(path):
    for number in range(len(read_index(path))):
        read_artifact(path, number), read_source(path, number)
    bundled_tasks(path), sw.load(path)


def read_cases(path):
    workload = read_workload([str(path)])
    for case in workload.cases:
        case.signature.name, case.signature.to_json(), case.signature.results
    if workload.errors:
        raise sw.InvalidValueError(workload.errors[0])


KINDS = {
    "workload": (lambda random: random.choice(WORKLOADS), [mutated], read_cases),
    "profile": ("runtime_bench/profiles/format-1.swp", [overwritten], read_profile),
    "bundle": ("cli/format-1.swb", [mutated, with_bad_json], read_bundle),
    "tuning file": ("formats/format-1.swt", [overwritten], read_tunings),
}


def read_damaged(kind, random, path):
    """Whether it was refused."""
    source, harms, read = KINDS[kind]
    data = source(random) if callable(source) else (TESTS / source).read_bytes()
    path.write_bytes(random.choice(harms)(random, data))
    with suppress(sw.StridewiseError), warnings.catch_warnings(action="ignore"):
        read(path)
        return False
    return True
