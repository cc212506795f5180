"""Published vision-language-action models: OpenVLA, OpenVLA-OFT, π0 and π0.5."""
