=== a subtraction that does not borrow sets the carry
immed[gprA_1, 5]
alu[--, gprA_1, -, 5]
immed[gprB_1, 0]
alu[gprA_12, gprB_1, +carry, 0]
=== 0x1_00000000 - 1, high word
immed[gprA_1, 0]
immed[gprA_2, 1]
alu[gprA_1, gprA_1, -, 1]
alu[gprA_12, gprA_2, -carry, 0]
=== +8, +16 and B-A: 0x1000 + 0x78 + 0x5678, taken from 0x12345678
load(gprB_1, 0x12345678)
immed[gprA_1, 0x1000]
alu[gprA_1, gprA_1, +8, gprB_1]
alu[gprA_1, gprA_1, +16, gprB_1]
alu[gprA_12, gprA_1, B-A, gprB_1]
=== no_cc keeps a live carry
immed[gprA_1, -1]
alu[gprA_1, gprA_1, +, 1]
alu[gprA_1, gprA_1, OR, 0x10], no_cc
alu[gprA_12, gprA_1, +carry, 0]
=== immed inverts after shifting, and merges bytes
immed[gprA_12, 0xffffedcb, <<8]
immed_b3[gprA_12, 0x12]
=== two ld_fields reverse 0x12345678
load(gprB_1, 0x12345678)
ld_field[gprA_12, 1111, gprB_1, >>rot8], gpr_wrboth
ld_field[gprA_12, 0101, gprB_12, >>rot16]
=== an indirect amount is the previous left operand, modulo 32
immed[gprA_1, 36]
alu[gprB_1, gprA_1, B, 0xff]
alu_shf[gprA_12, --, B, gprB_1, <<indirect]
=== asr takes its sign from the previous result
immed[gprB_1, 0x100]
alu[--, --, ~B, 0]
asr[gprA_12, gprB_1, >>4]
=== dbl_shf of 0x12:0x34000000
immed[gprA_1, 0x12]
immed[gprB_1, 0x3400, <<16]
dbl_shf[gprA_12, gprA_1, gprB_1, >>24]
=== the high word of 0xffffffff squared
immed[gprA_1, -1], gpr_wrboth
mul_step[gprA_1, gprB_1], start
#for STEP [32x32_step1, 32x32_step2, 32x32_step3, 32x32_step4]
mul_step[gprA_1, gprB_1], STEP
#endloop
mul_step[--, --], 32x32_last
mul_step[gprA_12, --], 32x32_last2
=== 0x10000 times 3
immed[gprA_1, 0x10000]
mul_step[gprA_1, 3], start
mul_step[gprA_1, 3], 24x8_step1
mul_step[gprA_12, --], 24x8_last
=== a narrow multiplication of a wide operand is unknown
immed[gprA_1, 0x10000]
mul_step[gprA_1, 3], start
mul_step[gprA_1, 3], 16x16_step1
mul_step[gprA_1, 3], 16x16_step2
mul_step[gprA_12, --], 16x16_last
=== pop_count of 0xf0f1
immed[gprB_1, 0xf0f1]
pop_count1[gprB_1]
pop_count2[gprB_1]
pop_count3[gprA_12, gprB_1]
=== byte_align_be by one byte
local_csr_wr[BYTE_INDEX, 1]
load(gprB_1, 0x11223344)
load(gprB_2, 0x55667788)
byte_align_be[--, gprB_1]
byte_align_be[gprA_12, gprB_2]
=== a local-memory offset is ORed in: word 1 with offset 1 is word 1
alu[gprA_1, gprA_22, +, 4]
local_csr_wr[ActLMAddr3, gprA_1]
settle()
immed[*l$index0[1], 1]
immed[*l$index0[2], 2]
alu[gprA_12, --, B, *l$index3[1]]
=== post-increment and post-decrement
settle()
immed[*l$index0++, 1]
immed[*l$index0--, 2]
alu[gprA_12, --, B, *l$index0++]
alu_shf[gprA_12, gprA_12, OR, *l$index0, <<4]
=== XferIndex is absolute, so it needs the context's number: the packet's second word
mem[read32, $0, PACKET, 0, 2], ctx_swap[sig1]
local_csr_rd[ACTIVE_CTX_STS]
immed[gprA_1, 0]
alu_shf[gprA_1, --, B, gprA_1, <<7]
local_csr_wr[T_INDEX, gprA_1]
settle()
alu[--, --, B, *$index++]
alu[gprA_12, --, B, *$index]
=== defer slots run either way, after the decision: 3
immed[gprA_12, 0]
alu[--, --, B, gprA_12]
bne[end#], defer[1]
alu[gprA_12, gprA_12, +, 1]
br_bset[gprA_12, 0, end#], defer[1]
alu[gprA_12, gprA_12, +, 2]
immed[gprA_12, 0xbad]
=== jump and rtn: 2
immed[gprA_1, 1]
jump[gprA_1, table#], targets[table#, second#], defer[1]
load_addr[gprB_1, end#]
table#: immed[gprA_12, 0xbad]
second#: rtn[gprB_1], defer[1]
immed[gprA_12, 2]
---
a subtraction that does not borrow sets the carry
    XDP_PASS, 0x00000001
0x1_00000000 - 1, high word
    XDP_PASS, 0x00000000
+8, +16 and B-A: 0x1000 + 0x78 + 0x5678, taken from 0x12345678
    XDP_PASS, 0x1233ef88
no_cc keeps a live carry
    XDP_PASS, 0x00000011
immed inverts after shifting, and merges bytes
    XDP_PASS, 0x12edcbff
two ld_fields reverse 0x12345678
    XDP_PASS, 0x78563412
an indirect amount is the previous left operand, modulo 32
    XDP_PASS, 0x00000ff0
asr takes its sign from the previous result
    XDP_PASS, 0xf0000010
dbl_shf of 0x12:0x34000000
    XDP_PASS, 0x00001234
the high word of 0xffffffff squared
    XDP_PASS, 0xfffffffe
0x10000 times 3
    XDP_PASS, 0x00030000
a narrow multiplication of a wide operand is unknown
    XDP_PASS
pop_count of 0xf0f1
    XDP_PASS, 0x00000009
byte_align_be by one byte
    XDP_PASS, 0x22334455
a local-memory offset is ORed in: word 1 with offset 1 is word 1
    XDP_PASS, 0x00000001
post-increment and post-decrement
    XDP_PASS, 0x00000021
XferIndex is absolute, so it needs the context's number: the packet's second word
    XDP_PASS, 0x04050607
defer slots run either way, after the decision: 3
    XDP_PASS, 0x00000003
jump and rtn: 2
    XDP_PASS, 0x00000002
