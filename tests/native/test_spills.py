"""The spill check reads ptxas's report, and refuses growth."""

from . import spills

REPORT = """\
ptxas info    : Compiling entry function '_ZN7nearops4cuda6kernelILi32EEEvPf' for 'sm_90'
ptxas info    : Function properties for _ZN7nearops4cuda6kernelILi32EEEvPf
    16 bytes stack frame, 12 bytes spill stores, 8 bytes spill loads
ptxas info    : Used 96 registers, used 1 barriers
"""


def test_only_growth_fails():
    found = spills.parse(REPORT)
    assert found == {"cuda::kernel<32>": [16, 12, 8]}
    assert spills.grown(found, {"cuda::kernel<32>": [24, 12, 8]}) == []
    assert spills.grown(found, {"cuda::kernel<32>": [16, 8, 8]}) == [
        "cuda::kernel<32>: spill stores of 12 bytes, recorded as 8"
    ]
    assert len(spills.grown(found, {})) == 3
