"""What only a vendor's caching allocator shows."""

from tests.gallery.exhibit import exhibit, faulty
from tests.gallery.toys import Encoder, MiB, block_of


@exhibit("fragmentation", "encoder")
def test_buffers_of_ever_larger_sizes(memprofile):
    def serve(model):
        # The peak is the same either way, but no cached segment fits a larger buffer.
        for size in sorted(range(100, 200, 20), reverse=not faulty()):
            block_of(size * MiB)

    memprofile.start(Encoder, name="encoder", process="same").run(serve)


@exhibit(None, None)
def test_on_a_device_that_earlier_tests_have_used(memprofile):
    encoder = memprofile.start(Encoder, name="encoder", process="same")
    encoder.run(lambda model: [block_of(size * MiB).numel() for size in (160, 180)])
    encoder.encode()
    encoder.close()
