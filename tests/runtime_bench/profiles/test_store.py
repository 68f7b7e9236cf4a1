import os
import random
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from support.made_up import CODE, ENVIRONMENT, HOSTILE_NAME, case, failed, timing

from stridewise import FileFormatError, InvalidValueError, Profile
from stridewise.core.artifact import Stage
from stridewise.runtime_bench.profiles.reader import ProfileReader
from stridewise.runtime_bench.profiles.results import CaseCode, Timing
from stridewise.runtime_bench.profiles.store import ProfileWriter
from stridewise.runtime_bench.profiles.summary import summarize

PROFILE = Profile(
    ENVIRONMENT,
    [case("b", count=3, transfer_us=5.0), case("a", name=HOSTILE_NAME), failed("c")],
    {"b": CODE},
    workload_id="resnet",
    extras={"probe": {"peak_gflops": 80.5}},
)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "odd ?#% name.swp"
    PROFILE.save(path)
    return path


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def run_until_killed(script, path):
    script += "\nimport os; os.kill(os.getpid(), 9)"
    child = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert child.returncode == -signal.SIGKILL, child.stderr


def kill_within_a_commit(path):
    """With a tiny cache, SQLite overwrites the file before the transaction ends."""
    run_until_killed(
        "import sqlite3, sys; database = sqlite3.connect(sys.argv[1], isolation_level=None)\n"
        "database.executescript('''PRAGMA cache_size = 1; BEGIN; DELETE FROM cases;\n"
        "UPDATE details SET result = randomblob(200000);''')",
        path,
    )
    assert Path(f"{path}-journal").exists()


def test_a_profile_comes_back_equal_from_one_untouched_file(path):
    before = contents(path.parent)
    assert list(before) == [path.name]
    assert Profile.load(path) == PROFILE
    assert Profile.load(str(path), code=False) == replace(PROFILE, code={})
    assert contents(path.parent) == before


def test_format_1_stays_readable():
    """This file was written by the first release. Never write it again."""
    path = Path(__file__).with_name("format-1.swp")
    assert Profile.load(path) == PROFILE
    assert [row.median_us for row in ProfileReader(path).summaries()] == [100, 100, None]


def test_a_real_run_of_format_1_keeps_its_samples_roofline_and_code():
    """Nor this one."""
    profile = Profile.load(Path(__file__).with_name("format-1-run.swp"))
    (run,) = profile.cases
    assert (round(run.median_us), len(run.timings["direct"].samples)) == (72, 18)
    assert round(run.kernels[0].roofline, 2) == 0.15 and profile.extras["ceilings"]
    assert "vfmadd" in profile.code[run.key].listings[run.kernels[0].dispatch.name].assembly


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_reads_from_a_read_only_folder(path):
    path.chmod(0o444)
    path.parent.chmod(0o555)
    try:
        assert Profile.load(path) == PROFILE
    finally:
        path.parent.chmod(0o755)


def test_odd_values_survive(path):
    odd = case("\udcff", status="wrong", error=float("inf"), timings={"direct": Timing(())})
    Profile(ENVIRONMENT, [odd]).save(path)
    assert ProfileReader(path).case(odd.key) == odd


def test_a_failed_save_keeps_the_old_file(path):
    before = contents(path.parent)
    with pytest.raises(TypeError):
        Profile(ENVIRONMENT, [case(signature={"not JSON": object()})]).save(path)
    assert contents(path.parent) == before


def test_saving_to_a_missing_folder_says_so(tmp_path):
    with pytest.raises(InvalidValueError, match="there is no folder"):
        PROFILE.save(tmp_path / "missing" / "p.swp")


def test_summaries_need_no_details(path):
    execute(path, "DELETE FROM details")
    rows = ProfileReader(path).summaries()
    assert rows == [summarize(case, number + 1) for number, case in enumerate(PROFILE.cases)]
    row = rows[0]
    assert (row.calls, row.median_us, row.p90_us, row.gflops, row.gbps) == (3, 100, 101, 50, 4)
    assert (row.speed_against_torch, row.copy_share) == (2, 0.25)
    assert (row.shapes, row.layouts) == ("4x64x56x56", "NHWC")
    with pytest.raises(FileFormatError, match="damaged"):
        Profile.load(path)


def test_one_case_and_its_code_on_demand_from_any_thread(path):
    reader = ProfileReader(path)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(reader.case, "b").result() == PROFILE.cases[0]
    assert (reader.code("b"), reader.code("a")) == (CODE, None)
    with pytest.raises(InvalidValueError, match="no case with the key 'z'"):
        reader.case("z")


def test_a_reader_follows_new_and_replaced_cases(path):
    with ProfileWriter.create(path, ENVIRONMENT) as writer:
        reader = ProfileReader(path)
        assert reader.summaries() == []
        writer.add(case("a"), CODE)
        writer.add(case("b"), None)
        seen = max(row.revision for row in reader.summaries())
        assert reader.summaries(since=seen) == []
        writer.add(case("c"), None)
        writer.add(failed("a"), None)
        writer.set_extra("probe", timing(1.0, rounds=1))
        assert [row.key for row in reader.summaries(since=seen)] == ["a", "c"]
    assert list(reader.cases()) == [failed("a"), case("b"), case("c")]
    assert reader.code("a") is None
    assert reader.extras() == {"probe": {"rounds": [[0.99, 1.0, 1.01]]}}
    assert list(contents(path.parent)) == [path.name]


def test_more_cases_than_a_batch(path):
    cases = [failed(str(number)) for number in range(1001)]
    Profile(ENVIRONMENT, cases).save(path)
    assert list(ProfileReader(path).cases()) == cases


def test_equal_texts_are_stored_once_and_compressed(path):
    text = random.Random(0).randbytes(200_000).hex()
    code = {key: CaseCode((Stage("one", text), Stage("two", text))) for key in "abc"}
    Profile(ENVIRONMENT, [case(key) for key in code], code).save(path)
    assert path.stat().st_size < len(text)
    assert Profile.load(path).code == code


def test_a_killed_run_keeps_its_cases_and_resumes(path):
    run_until_killed(
        "import sys; from stridewise.runtime_bench.profiles.store import *\n"
        "writer = ProfileWriter.resume(sys.argv[1])\n"
        "writer.add(CaseResult('d', 'pool', 'pool', 'skipped'), None)",
        path,
    )
    assert list(contents(path.parent)) == [path.name]
    with ProfileWriter.resume(path) as writer:
        assert (writer.workload_id, writer.environment) == ("resnet", ENVIRONMENT)
        writer.add(case("e"), None)
    assert [case.key for case in Profile.load(path).cases] == list("bacde")


def test_a_kill_within_a_commit_reads_as_before_it_and_resumes(path):
    kill_within_a_commit(path)
    before = contents(path.parent)
    assert Profile.load(path) == PROFILE
    assert contents(path.parent) == before
    with ProfileWriter.resume(path) as writer:
        writer.add(PROFILE.cases[0], PROFILE.code["b"])
    assert list(contents(path.parent)) == [path.name]
    assert Profile.load(path) == PROFILE


def test_a_new_profile_ignores_the_journal_of_a_killed_one(path):
    kill_within_a_commit(path)
    with ProfileWriter.create(path, ENVIRONMENT) as writer:
        writer.add(case("new"), None)
    assert Profile.load(path) == Profile(ENVIRONMENT, [case("new")])


def cut_to(length):
    return lambda path: path.write_bytes(path.read_bytes()[:length])


def another_programs_database(path):
    path.unlink()
    execute(path, "PRAGMA journal_mode = WAL; CREATE TABLE cases (x)")


@pytest.mark.parametrize("open_it", [Profile.load, ProfileReader, ProfileWriter.resume])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_to(0), "is empty"),
        (cut_to(50), "damaged"),
        (cut_to(8192), "damaged"),
        (cut_to(-1), "damaged"),
        (lambda path: path.write_text("conv -n 4\n" * 50), "not a stridewise profile"),
        (another_programs_database, "not a stridewise profile"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "newer format 2.*upgrade"),
        (lambda path: execute(path, "DROP TABLE metadata"), "damaged"),
        (lambda path: execute(path, "UPDATE metadata SET json = '[]'"), "damaged"),
    ],
)
def test_a_bad_file_is_refused_and_left_alone(path, open_it, spoil, message):
    spoil(path)
    before = contents(path.parent)
    with pytest.raises(FileFormatError, match=message):
        open_it(path)
    assert contents(path.parent) == before


def test_random_damage_raises_our_error_or_spares_the_results(path):
    whole, chance = path.read_bytes(), random.Random(0)
    used = [place for place, byte in enumerate(whole) if byte]
    for place in chance.sample(used, 200):
        path.write_bytes(whole[:place] + chance.randbytes(1) + whole[place + 1 :])
        with suppress(FileFormatError):
            assert all(case in PROFILE.cases for case in Profile.load(path).cases)


@pytest.mark.parametrize("open_it", [Profile.load, ProfileWriter.resume])
def test_a_missing_file_is_not_created(tmp_path, open_it):
    with pytest.raises(InvalidValueError, match="there is no profile"):
        open_it(tmp_path / "p.swp")
    with pytest.raises(InvalidValueError, match="not a file"):
        open_it(tmp_path)
    assert contents(tmp_path) == {}
