"""Filter an encrypted signal: a 31-tap low-pass FIR filter takes a whistle out of a tone."""

import torch
from torch import nn

import pcmm_torch as pcmm

RATE, CUTOFF, TAPS = 8000, 1000, 31

time = torch.arange(2000) / RATE
tone = 0.5 * torch.sin(2 * torch.pi * 220 * time)
signal = (tone + 0.4 * torch.sin(2 * torch.pi * 3000 * time))[None]

# A windowed sinc. Conv1d correlates, so taps that are not symmetric need the flip.
taps = torch.sinc(2 * CUTOFF / RATE * (torch.arange(TAPS) - TAPS // 2))
taps *= torch.hamming_window(TAPS, periodic=False)
lowpass = nn.Conv1d(1, 1, TAPS, padding="same", bias=False)  # or padding_mode="circular"
lowpass.weight.data[0, 0] = taps.flip(0) / taps.sum()
encrypted_lowpass = pcmm.EncryptedConv.from_float(lowpass, weight_bits=12)

key = pcmm.SecretKey.generate()
filtered = key.decrypt(encrypted_lowpass(key.public_key.encrypt(signal, max_abs=1.0, bits=14)))

for title, samples in (("before", signal), ("after", filtered)):
    noise = (samples[0] - tone)[TAPS:-TAPS]
    print(f"signal to noise {title}: {20 * torch.log10(tone.std() / noise.std()):.0f} dB")
print(f"largest difference from float: {(filtered - lowpass(signal)).abs().max():.4f}")
