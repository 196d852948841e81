"""A source's weights as the export reads them, without the time that writing graphs takes."""

from pathlib import Path

import numpy as np

from ortdiffusion.export.contents import read_contents
from ortdiffusion.export.job import open_model
from ortdiffusion.export.options import ExportOptions


def contents_of(source, **options):
    options = ExportOptions(**options)
    contents = read_contents(open_model(source, options), options)
    if options.checkpoint:
        contents.denoiser.weights.apply_fine_tune(Path(options.checkpoint))
    return contents


def checked(source, part, **options):
    network = contents_of(source, **options).networks[part]
    network.check_weights()
    return network


def assert_reads(network, expected):
    """`expected` is under the names of a diffusers folder."""
    for name in network.shapes():
        (key,) = {*network.stored_names(name)} & expected.keys()
        np.testing.assert_array_equal(network.weights.read(name), expected[key], strict=True)
