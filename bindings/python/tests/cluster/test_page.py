from ray import serve

from support import run_examples


def test_the_examples_in_the_documentation(documented_files):
    try:
        names = run_examples("ray.md")
    finally:
        serve.delete("default")
    assert names["reply"].choices[0].finish_reason
