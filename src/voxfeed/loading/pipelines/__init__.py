"""How batches are made: `base` is what all ways share, then one for voxfeed's Datasets and two for torch's."""
