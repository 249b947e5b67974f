=== every form, as a fragment
.unchecked
br[firmware_done#]
start#:
alu[gprB_22, gprB_22, AND, *l$index1]
ALU[*L$INDEX0[15], *l$index3++, xor, $xfer_3], NO_CC
alu[$0, gprA_1, b-a, 0X1F]
alu[gprA_7, gprA_7, +carry, 0], gpr_wrboth
alu[gprA_1, gprA_2, B, gprB_3]
alu[gprA_1, --, ~B, gprA_2, <<(2 + 2)]
alu_shf[gprB_2, 0xff, AND~, gprB_2, >>indirect]
alu_shf[--, $2, OR, *$index++, <<rot9]
dbl_shf[gprA_7, gprA_7, gprB_6, >>24]
asr[gprA_3, $1, >>31]
byte_align_be[gprA_3, gprA_1]
byte_align_le[gprA_3, gprB_1]
immed[gprA_2, -2]
immed[gprA_2, 0x12340000]
immed[gprA_2, 0xffffedcb, <<8]
immed_w1[gprB_2, 0x4411]
immed_b2[*l$index2[3], 0x44]
ld_field[gprA_0, 1100, 0x82, <<16]
ld_field_w_clr[gprB_6, 0001, $2, >>24], load_cc
mul_step[gprA_2, 9], 24x8_start
mul_step[gprA_2, 9], 24x8_step1
mul_step[gprB_2, --], 24x8_last
ffs[gprA_1, gprB_2]
pop_count1[gprA_1]
pop_count2[gprA_1]
pop_count3[gprB_1, gprA_1]
crc_le[crc_32, --, gprB_4], bytes_0_1, bit_swap
cam_write[gprB_1, gprA_2, 3]
local_csr_rd[PSEUDO_RANDOM_NUMBER]
immed[gprA_1, 0]
blo[start#], defer[1]
    nop
br_bclr[gprA_4, 31, start#]
br!=byte[$2, 3, 0x91, start# + 1]
br=ctx[2, start#]
br_!inp_state[nn_full, start#]
mem[read32_swap, $0, gprA_2, 12, 6], sig_done[sig1]
ctx_arb[sig1], br[next#]
next#: mem[add64, $0, gprB_1, <<8, gprA_0, 1], ctx_swap[1]
mem[add, $0, gprB_0, gprA_1, <<8, 1], ctx_swap[sig1]
cls[read, $0, gprA_0, 0, 2], ctx_swap[sig1]
ctx_arb[voluntary]
local_csr_wr[ACTIVE_LM_ADDR_3, gprB_21]
rtn[gprA_21]
jump[gprB_1, start#], targets[start#]
=== each faulty line is reported
alu[gprA_1, gprA_1, +, 256]
alu_shf[gprA_1, gprA_1, +, gprB_1, <<1]
immed[gprA_1, 0x12345678]
ld_field[gprA_1, 12, gprB_1]
alu[gprA_1, gprA_1, +]
mov[gprA_1, 1]
br[nowhere#]
nop, defer[1]
mem[read32, $0, gprA_1, 0, 9], ctx_swap[sig1]
immed[gprA_1, 010]
=== operands that do not fit their instruction
alu[gprA_1, $0, +, $1]
alu_shf[gprA_1, --, B, *l$index0[8], <<1]
mem[read32, $0, gprA_1, 128, 1], ctx_swap[sig1]
br[firmware_done#], defer[3]
=== hazards
local_csr_wr[ActLMAddr3, gprA_22]
immed[*l$index3, 0]
br[firmware_done#], defer[1]
br[firmware_done#]
=== a breach of the firmware's contract is a warning
immed[gprA_23, 0]
