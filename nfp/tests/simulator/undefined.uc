=== a branch on a register that was never written
alu[--, --, B, gprA_1]
beq[end#]
=== a verdict that was never written
br[firmware_done#]
=== a branch on the flags at entry
beq[end#]
=== junk that is masked, shifted or merged away is harmless
alu[gprA_12, gprA_1, AND, 0xf0]
ld_field[gprA_12, 0100, 0x12, <<16]
br=byte[gprA_12, 2, 0x12, end#]
br_bset[gprA_12, 4, end#]
=== one defined bit decides a test for zero
alu[--, gprA_1, OR, 1]
bne[end#]
=== junk spreads upward through a sum, only as far as a carry can
alu[gprA_1, gprA_1, AND, 0xf0]
alu[gprA_12, gprA_1, +, 0x11]
=== each bank has its own register
immed[gprA_1, 0]
br_bset[gprB_1, 0, end#]
=== a write transfer register cannot be read back
immed[$0, 0]
br_bset[$0, 0, end#]
=== a logic operation destroys the carry
alu[--, gprA_22, -, 1]
alu[--, gprA_22, AND, 1]
bcs[end#]
=== a swap loses the flags
alu[--, gprA_22, -, 1]
ctx_arb[voluntary]
bcs[end#]
=== bytes past the end of the packet may be read
mem[read32, $0, PACKET, 62, 8], ctx_swap[sig1]
alu[gprA_12, --, B, $0]
=== and branched on, if both ways end alike
mem[read32, $0, PACKET, 64, 1], ctx_swap[sig1]
br_bset[$0, 0, end#]
br_bset[$0, 1, end#]
=== but not if the verdicts differ
mem[read32, $0, PACKET, 64, 1], ctx_swap[sig1]
immed[gprA_0, 0x110000]
br_bset[$0, 0, firmware_done#]
br_bset[$0, 1, firmware_done#]
br[firmware_done#], defer[1]
immed[gprA_0, 0x220000]
=== nor if one way writes
mem[read32, $0, PACKET, 64, 1], ctx_swap[sig1]
br_bset[$0, 0, end#], defer[1]
immed[$0, 0]
mem[write32, $0, PACKET, 0, 1], ctx_swap[sig1]
=== bytes past the count of read8
mem[read8, $0, PACKET, 1, 3], ctx_swap[sig1]
alu[gprA_12, --, B, $0]
=== junk written to the packet
ld_field[gprA_1, 0001, 0x12]
alu[$0, --, B, gprA_1]
mem[write8_swap, $0, PACKET, 0, 2], ctx_swap[sig1]
=== junk beside what is written
ld_field[gprA_1, 0001, 0x12]
alu[$0, --, B, gprA_1]
mem[write8_swap, $0, PACKET, 0, 1], ctx_swap[sig1]
=== junk in an address
mem[read32, $0, gprA_1, 0, 1], ctx_swap[sig1]
=== junk in a key
settle()
call(firmware_lookup#, 1)
=== index 3 on entry
alu[gprA_12, --, B, *l$index3]
=== the firmware's bits of the length word
alu[gprA_12, --, B, *l$index1]
=== inferred: a double shift by 0
immed[gprA_1, 0], gpr_wrboth
alu[--, gprA_1, OR, 0]
dbl_shf[gprA_12, 1, gprB_1, >>indirect]
=== inferred: Z after a branch
alu[--, gprA_22, -, 1]
beq[end#]
bne[end#]
=== settled: the carry after a branch
alu[--, gprA_22, -, 1]
beq[end#]
bcs[end#]
=== inferred: Z after -carry
alu[--, gprA_22, -, 1]
alu[--, gprA_22, -carry, 1]
bne[end#]
=== inferred: which bit ffs finds
ffs[gprA_12, 0x28]
=== inferred: a swapped shift amount
immed[gprB_1, 4]
alu[--, gprB_1, OR, 0]
alu_shf[gprA_12, --, B, 1, <<indirect]
=== inferred: a second signal
mem[read32, $0, PACKET, 0, 1], ctx_swap[sig2]
---
a branch on a register that was never written
    word 1: this branch depends on an undefined value
a verdict that was never written
    word 0: the verdict depends on an undefined value
a branch on the flags at entry
    word 0: this branch depends on an undefined value
junk that is masked, shifted or merged away is harmless
    XDP_PASS, 0x001200?0
one defined bit decides a test for zero
    XDP_PASS
junk spreads upward through a sum, only as far as a carry can
    XDP_PASS, 0x00000??1
each bank has its own register
    word 1: this branch depends on an undefined value
a write transfer register cannot be read back
    word 1: this branch depends on an undefined value
a logic operation destroys the carry
    word 2: this branch depends on an undefined value
a swap loses the flags
    word 2: this branch depends on an undefined value
bytes past the end of the packet may be read
    XDP_PASS, 0x3e3f????
and branched on, if both ways end alike
    XDP_PASS
but not if the verdicts differ
    word 2: this branch depends on an undefined value
nor if one way writes
    word 1: this branch depends on an undefined value
bytes past the count of read8
    XDP_PASS, 0x010203??
junk written to the packet
    word 2: the data that this writes depends on an undefined value
junk beside what is written
    XDP_PASS, 64 bytes [12, 01, 02, 03, 04, 05, 06, 07]
junk in an address
    word 0: the address of a command depends on an undefined value
junk in a key
    word 5: the data passed to a helper depends on an undefined value
index 3 on entry
    word 0: a local-memory address depends on an undefined value
the firmware's bits of the length word
    XDP_PASS, 0x?????040
inferred: a double shift by 0
    XDP_PASS
    with inferences: XDP_PASS, 0x00000000
inferred: Z after a branch
    word 2: this branch depends on an undefined value
    with inferences: XDP_PASS
settled: the carry after a branch
    XDP_PASS
inferred: Z after -carry
    word 2: this branch depends on an undefined value
    with inferences: XDP_PASS
inferred: which bit ffs finds
    XDP_PASS
    with inferences: XDP_PASS, 0x00000003
inferred: a swapped shift amount
    word 2: the amount of this indirect shift is a swapped operand, and it is not settled that this works
    with inferences: XDP_PASS, 0x00000010
    static: the same
inferred: a second signal
    word 0: it is not settled that the firmware leaves signal 2 free; signal 1 is
    with inferences: XDP_PASS
    static: the same
