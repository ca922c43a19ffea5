"""The stages of `build`: a `Job` is built in memory or streamed, and its `Outcome` is written up as a bundle."""
