import threading

from draftwire.weights import prefetch


def test_the_shards_that_fit_in_memory_are_read_at_once(tmp_path, monkeypatch):
    files = [tmp_path / str(number) for number in range(4)]
    for each in files:
        each.write_bytes(bytes(100))
    together, begun, read = threading.Barrier(4), [], prefetch._read

    def meet(file):
        read(file)
        begun.append(file)
        together.wait(60)

    monkeypatch.setattr(prefetch, "available_memory", lambda: 700)
    monkeypatch.setattr(prefetch, "_read", meet)
    prefetch.prefetch(files)
    together.wait(60)
    assert sorted(begun) == files[:3]
