from attncache.methods.sample_cache import SampleCache


def test_only_samples_within_max_bytes_are_cached():
    cache, loaded = SampleCache(len, max_bytes=5), []

    def load_sample(key):
        loaded.append(key)
        return key.encode()

    keys = ["abc", "defg", "hi"] * 2
    assert [cache.get_sample(key, load_sample) for key in keys] == [key.encode() for key in keys]
    assert loaded == ["abc", "defg", "hi", "defg"]
