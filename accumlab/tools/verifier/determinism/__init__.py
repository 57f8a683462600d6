"""Control a training's random numbers, so that two splits meet the same samples and the same noise."""
