from minrepro.probe.ring import Ring, read_lines


def test_a_full_ring_keeps_the_newest_whole_lines(tmp_path):
    ring = Ring(str(tmp_path / "ring"), 256)
    lines = [b"record %d" % number for number in range(1000)]
    for line in lines:
        ring.write(line + b"\n")
    kept = read_lines(str(tmp_path / "ring"))
    assert len(kept) >= 20
    assert kept == lines[-len(kept) :]
