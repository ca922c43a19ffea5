"""The stages of `build`. A `Job` goes the `tuned` or the `streamed` way to an `Outcome`, which is then completed."""
