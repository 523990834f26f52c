"""Peers' times from a separate run, on one H100 80GB HBM3 at 700 W, by the method of `timing`.

The decode and MLA times leave out the peers' planning kernels.
"""

DEVICE = "H100 80GB HBM3"
VERSIONS = (
    "FlashAttention-3 at 0251105a, FlashMLA at 9241ae3e, cuDNN 9.19, CUDA 13.0 and torch 2.11"
)
# That card's ceilings.
FLOPS_PER_SECOND = 800e12
BYTES_PER_SECOND = 3170e9

# Microseconds, by case and peer. For a paged case, cuDNN ran on the same keys without pages.
TIMES_US: dict[str, dict[str, float]] = {
    # dense
    "d64 h32 b16 s1024 full": {"fa3": 349.71, "cudnn": 308.26},
    "d64 h32 b16 s1024 causal": {"fa3": 232.77, "cudnn": 200.05},
    "d64 h32 b4 s4096 full": {"fa3": 1023.9, "cudnn": 1122.1},
    "d64 h32 b4 s4096 causal": {"fa3": 556.69, "cudnn": 623.04},
    "d64 h32 b1 s16384 full": {"fa3": 3685.89, "cudnn": 4368.67},
    "d64 h32 b1 s16384 causal": {"fa3": 1894.59, "cudnn": 2293.06},
    "d128 h16 b16 s1024 full": {"fa3": 215.18, "cudnn": 222.03},
    "d128 h16 b16 s1024 causal": {"fa3": 152.02, "cudnn": 154.78},
    "d128 h16 b4 s4096 full": {"fa3": 749.02, "cudnn": 807.04},
    "d128 h16 b4 s4096 causal": {"fa3": 400.11, "cudnn": 474.8},
    "d128 h16 b1 s16384 full": {"fa3": 2884.1, "cudnn": 3159.14},
    "d128 h16 b1 s16384 causal": {"fa3": 1444.13, "cudnn": 1712.59},
    "d192/128 h16 b16 s1024 full": {"fa3": 263.94, "cudnn": 299.78},
    "d192/128 h16 b16 s1024 causal": {"fa3": 181.15, "cudnn": 198.18},
    "d192/128 h16 b4 s4096 full": {"fa3": 892.5, "cudnn": 1025.34},
    "d192/128 h16 b4 s4096 causal": {"fa3": 496.86, "cudnn": 592.54},
    "d192/128 h16 b1 s16384 full": {"fa3": 3469.7, "cudnn": 3971.71},
    "d192/128 h16 b1 s16384 causal": {"fa3": 1724.8, "cudnn": 2199.14},
    "d192 h16 b16 s1024 full": {"fa3": 321.74, "cudnn": 330.77},
    "d192 h16 b16 s1024 causal": {"fa3": 216.22, "cudnn": 216.58},
    "d192 h16 b4 s4096 full": {"fa3": 1046.56, "cudnn": 1167.14},
    "d192 h16 b4 s4096 causal": {"fa3": 573.5, "cudnn": 662.53},
    "d192 h16 b1 s16384 full": {"fa3": 4032.67, "cudnn": 4540.16},
    "d192 h16 b1 s16384 causal": {"fa3": 2014.8, "cudnn": 2442.32},
    "d256 h8 b16 s1024 full": {"fa3": 206.74, "cudnn": 218.53},
    "d256 h8 b16 s1024 causal": {"fa3": 144.83, "cudnn": 149.47},
    "d256 h8 b4 s4096 full": {"fa3": 694.13, "cudnn": 750.3},
    "d256 h8 b4 s4096 causal": {"fa3": 381.97, "cudnn": 455.15},
    "d256 h8 b1 s16384 full": {"fa3": 2655.7, "cudnn": 2898.59},
    "d256 h8 b1 s16384 causal": {"fa3": 1342.72, "cudnn": 1663.87},
    # window
    "d128 h16 b2 s8192 causal window(1024,None)": {"fa3": 236.29},
    "d192/128 h16 b2 s8192 causal window(1024,None)": {"fa3": 306.91},
    "d192 h16 b2 s8192 causal window(1024,None)": {"fa3": 348.45},
    # dense-backward
    "d64 h32 b16 s1024 full backward": {"fa3": 834.27, "cudnn": 982.27},
    "d64 h32 b16 s1024 causal backward": {"fa3": 655.66, "cudnn": 741.12},
    "d64 h32 b4 s4096 full backward": {"fa3": 2506.91, "cudnn": 2992.26},
    "d64 h32 b4 s4096 causal backward": {"fa3": 1390.94, "cudnn": 1806.4},
    "d64 h32 b1 s16384 full backward": {"fa3": 9265.76, "cudnn": 11175.23},
    "d64 h32 b1 s16384 causal backward": {"fa3": 4560.51, "cudnn": 5986.59},
    "d128 h16 b16 s1024 full backward": {"fa3": 745.12, "cudnn": 817.6},
    "d128 h16 b16 s1024 causal backward": {"fa3": 555.47, "cudnn": 600.29},
    "d128 h16 b4 s4096 full backward": {"fa3": 2229.36, "cudnn": 2447.25},
    "d128 h16 b4 s4096 causal backward": {"fa3": 1253.89, "cudnn": 1450.46},
    "d128 h16 b1 s16384 full backward": {"fa3": 8112.38, "cudnn": 9042.14},
    "d128 h16 b1 s16384 causal backward": {"fa3": 4123.12, "cudnn": 4679.1},
    "d192/128 h16 b16 s1024 full backward": {"fa3": 1228.74, "cudnn": 1776.8},
    "d192/128 h16 b16 s1024 causal backward": {"fa3": 861.52, "cudnn": 879.58},
    "d192/128 h16 b4 s4096 full backward": {"fa3": 3648.64, "cudnn": 6262.56},
    "d192/128 h16 b4 s4096 causal backward": {"fa3": 2045.92, "cudnn": 2048.48},
    "d192/128 h16 b1 s16384 full backward": {"fa3": 13643.46, "cudnn": 24592.77},
    "d192/128 h16 b1 s16384 causal backward": {"fa3": 7047.1, "cudnn": 6681.15},
    "d192 h16 b16 s1024 full backward": {"fa3": 1281.25, "cudnn": 2004.93},
    "d192 h16 b16 s1024 causal backward": {"fa3": 910.22, "cudnn": 1209.6},
    "d192 h16 b4 s4096 full backward": {"fa3": 3704.9, "cudnn": 5805.31},
    "d192 h16 b4 s4096 causal backward": {"fa3": 2094.13, "cudnn": 3180.86},
    "d192 h16 b1 s16384 full backward": {"fa3": 13765.18, "cudnn": 26672.67},
    "d192 h16 b1 s16384 causal backward": {"fa3": 7170.78, "cudnn": 12299.23},
    "d256 h8 b16 s1024 full backward": {"fa3": 972.9, "cudnn": 1191.28},
    "d256 h8 b16 s1024 causal backward": {"fa3": 663.42, "cudnn": 719.42},
    "d256 h8 b4 s4096 full backward": {"fa3": 3008.38, "cudnn": 3537.63},
    "d256 h8 b4 s4096 causal backward": {"fa3": 1609.34, "cudnn": 1865.34},
    "d256 h8 b1 s16384 full backward": {"fa3": 11084.1, "cudnn": 14582.85},
    "d256 h8 b1 s16384 causal backward": {"fa3": 5557.89, "cudnn": 6607.49},
    # window-backward
    "d128 h16 b2 s8192 causal window(1024,None) backward": {"fa3": 773.73},
    "d192/128 h16 b2 s8192 causal window(1024,None) backward": {"fa3": 1250.18},
    "d192 h16 b2 s8192 causal window(1024,None) backward": {"fa3": 1291.49},
    # prefill
    "d128 h32/8 ragged b8 s2048/4096 page1 causal": {"fa3": 1318.24},
    "d128 h32/8 ragged b8 s2048/4096 page16 causal": {"fa3": 1320.03},
    "d128 h32/8 ragged b8 s2048/4096 page128 causal": {"fa3": 1185.39},
    "d128 h32/8 ragged b8 s2048/4096 page256 causal": {"fa3": 1194.38},
    "d128 h32/8 b8 s2048/4096 causal": {"fa3": 1139.89},
    # decode
    "d128 h32/8 b64 s1/4096 page16 causal": {"fa3": 362.66, "cudnn": 349.45},
    "d128 h32/8 b64 s1/4096 page256 causal": {"fa3": 358.51, "cudnn": 349.45},
    "d128 h32/8 b8 s1/2048 page16 causal": {"fa3": 31.96, "cudnn": 29.17},
    "d128 h32/8 b8 s1/2048 page256 causal": {"fa3": 31.06, "cudnn": 29.17},
    "d128 h32/8 b1 s1/131072 page16 causal": {"fa3": 188.0, "cudnn": 179.78},
    "d128 h32/8 b1 s1/131072 page256 causal": {"fa3": 191.33, "cudnn": 179.78},
    "d128 h32/8 b64 s1/1024..65536 page16 causal": {"fa3": 191.66},
    "d128 h32/8 b64 s1/1024..65536 page256 causal": {"fa3": 187.78},
    "d128 h32/8 ragged b64 s1..2048/4096 page16 causal": {"fa3": 520.18},
    "d128 h32/8 ragged b64 s1..2048/4096 page256 causal": {"fa3": 499.38},
    # mla
    "d576/512 h16/1 b128 s1/4096 page64 causal": {"fa3": 212.91, "flashmla": 207.88},
    "d576/512 h64/1 b128 s1/4096 page64 causal": {"fa3": 218.64, "flashmla": 211.69},
    "d576/512 h128/1 b128 s1/4096 page64 causal": {"fa3": 249.13, "flashmla": 244.24},
    "d576/512 h128/1 b128 s2/4096 page64 causal": {"fa3": 460.07, "flashmla": 436.89},
    "d576/512 h128/1 b1 s1/32768 page64 causal": {"fa3": 41.35, "flashmla": 41.13},
    "d576/512 h16/1 b8 s1/8192 page64 causal": {"fa3": 40.57, "flashmla": 37.48},
}
