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
alu_shf[--, gprA_2, OR, *$index++, <<rot9]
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
=== the vendor's names for CSRs
#for CSR [TIMESTAMP_HIGH, MAILBOX_0, CSR_CTX_POINTER, INDIRECT_LM_ADDR_0, CMD_INDIRECT_REF_0, ACTIVE_CTX_STS, NN_GET,
          BYTE_INDEX, CRC_REMAINDER, ACTIVE_LM_ADDR_2_BYTE_INDEX, T_INDEX]
    local_csr_rd[CSR]
    immed[gprA_0, 0]
#endloop
br[firmware_done#]
---
=== every form, as a fragment
warning: the amount of this indirect shift is a swapped operand, and it is not settled that this works
  --> test.uc:10:1
   |
10 | alu_shf[gprB_2, 0xff, AND~, gprB_2, >>indirect]
   | ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^

    br[firmware_done#]
L3073#:
    alu[gprB_22, gprB_22, AND, *l$index1]
L3074#:
    alu[*l$index0[15], *l$index3++, XOR, $xfer_3], no_cc
    alu[$xfer_0, gprA_1, B-A, 0x1f]
    alu[gprA_7, gprA_7, +carry, 0x0], gpr_wrboth
    alu[gprA_1, gprA_2, B, gprB_3]
    alu_shf[gprA_1, gprB_0, ~B, gprA_2, <<4]
    alu_shf[gprB_2, 0xff, AND~, gprB_2, >>indirect]
    alu_shf[--, gprA_2, OR, *$index++, >>rot23]
    dbl_shf[gprA_7, gprA_7, gprB_6, >>24]
    asr[gprA_3, $xfer_1, >>31]
    byte_align_be[gprA_3, gprA_1]
    byte_align_le[gprA_3, gprB_1]
    immed[gprA_2, 0xfffffffe]
    immed[gprA_2, 0x1234, <<16]
    immed[gprA_2, 0xffffedcb, <<8]
    immed_w1[gprB_2, 0x4411]
    immed_b2[*l$index2[3], 0x44]
    ld_field[gprA_0, 1100, 0x82, <<16]
    ld_field_w_clr[gprB_6, 0001, $xfer_2, >>24], load_cc
    mul_step[gprA_2, 0x9], start
    mul_step[gprA_2, 0x9], 24x8_step1
    mul_step[gprB_2, --], 24x8_last
    ffs[gprA_1, gprB_2]
    pop_count1[gprA_1]
    pop_count2[gprA_1]
    pop_count3[gprB_1, gprA_1]
    crc_le[crc_32, --, gprB_4], bytes_0_1, bit_swap
    cam_write[gprB_1, gprA_2, 3]
    local_csr_rd[PseudoRndNum]
    immed[gprA_1, 0x0]
    bcc[L3073#], defer[1]
        nop
    br_bclr[gprA_4, 31, L3073#]
    br!=byte[$xfer_2, 3, 0x91, L3074#]
    br=ctx[2, L3073#]
    br_!inp_state[nn_full, L3073#]
    mem[read32_swap, $xfer_0, gprA_2, 0xc, 6], sig_done[sig1]
    ctx_arb[sig1], br[L3111#]
L3111#:
    mem[add64, $xfer_0, gprB_1, <<8, gprA_0, 5], ctx_swap[sig1]
    mem[add, $xfer_0, gprA_1, <<8, gprB_0, 1], ctx_swap[sig1]
    cls[read, $xfer_0, gprA_0, 0x0, 2], ctx_swap[sig1]
    ctx_arb[voluntary]
    local_csr_wr[ActLMAddr3, gprB_21]
    rtn[gprA_21]
    jump[gprB_1, L3073#]

=== each faulty line is reported
error: the constant 256 is not from 0 to 255
 --> test.uc:1:24
  |
1 | alu[gprA_1, gprA_1, +, 256]
  |                        ^^^
  |
  = help: load it into a register with `immed`

error: `+` is not an operator of alu_shf
 --> test.uc:2:25
  |
2 | alu_shf[gprA_1, gprA_1, +, gprB_1, <<1]
  |                         ^
  |
  = help: only B, ~B, AND, ~AND, AND~ and OR can be combined with a shift

error: one `immed` cannot load 0x12345678
 --> test.uc:3:15
  |
3 | immed[gprA_1, 0x12345678]
  |               ^^^^^^^^^^
  |
  = help: load the low half with `immed`, then the high half with `immed_w1`

error: a byte mask is four binary digits, such as `0011`
 --> test.uc:4:18
  |
4 | ld_field[gprA_1, 12, gprB_1]
  |                  ^^

error: expected `alu[dest, left, operator, right, optional shift]`
 --> test.uc:5:1
  |
5 | alu[gprA_1, gprA_1, +]
  | ^^^^^^^^^^^^^^^^^^^^^^

error: there is no instruction or macro `mov`
 --> test.uc:6:1
  |
6 | mov[gprA_1, 1]
  | ^^^^^^^^^^^^^^

error: there is no label `nowhere#`
 --> test.uc:7:4
  |
7 | br[nowhere#]
  |    ^^^^^^^

error: `nop` cannot take `defer` here
 --> test.uc:8:6
  |
8 | nop, defer[1]
  |      ^^^^^^^^

error: the count is 9, but must be from 1 to 8
 --> test.uc:9:28
  |
9 | mem[read32, $0, gprA_1, 0, 9], ctx_swap[sig1]
  |                            ^
  |
  = help: with `indirect_ref`, a previous result of 0x80 + ((n - 1) << 8) gives a count of up to 32

error: `010` could be octal or decimal
  --> test.uc:10:15
   |
10 | immed[gprA_1, 010]
   |               ^^^
   |
   = help: drop the leading zero

=== operands that do not fit their instruction
error: one instruction cannot read both $xfer_0 and $xfer_1
 --> test.uc:1:1
  |
1 | alu[gprA_1, $0, +, $1]
  | ^^^^^^^^^^^^^^^^^^^^^^

error: this instruction cannot take *l$index0[8] as an operand
 --> test.uc:2:24
  |
2 | alu_shf[gprA_1, --, B, *l$index0[8], <<1]
  |                        ^^^^^^^^^^^^

error: this instruction cannot take 0x80 as an operand
 --> test.uc:3:25
  |
3 | mem[read32, $0, gprA_1, 128, 1], ctx_swap[sig1]
  |                         ^^^

error: the defer count is 3, but must be from 0 to 2
 --> test.uc:4:1
  |
4 | br[firmware_done#], defer[3]
  | ^^^^^^^^^^^^^^^^^^^^^^^^^^^^

=== hazards
error: local-memory index 3 is used too soon after it is written: 3 cycle(s) must lie between, so 3 more
 --> test.uc:2:1
  |
2 | immed[*l$index3, 0]
  | ^^^^^^^^^^^^^^^^^^^

error: a defer slot cannot hold a branch
 --> test.uc:3:1
  |
3 | br[firmware_done#], defer[1]
  | ^^^^^^^^^^^^^^^^^^^^^^^^^^^^

=== a breach of the firmware's contract is a warning
warning: gprA_23 belongs to the firmware, and must not be written
 --> test.uc:1:1
  |
1 | immed[gprA_23, 0]
  | ^^^^^^^^^^^^^^^^^

    immed[gprA_23, 0x0]

=== the vendor's names for CSRs
    local_csr_rd[TimestampHgh]
    immed[gprA_0, 0x0]
    local_csr_rd[Mailbox0]
    immed[gprA_0, 0x0]
    local_csr_rd[CSRCtxPtr]
    immed[gprA_0, 0x0]
    local_csr_rd[IndLMAddr0]
    immed[gprA_0, 0x0]
    local_csr_rd[CmdIndirectRef0]
    immed[gprA_0, 0x0]
    local_csr_rd[ActCtxStatus]
    immed[gprA_0, 0x0]
    local_csr_rd[NNGet]
    immed[gprA_0, 0x0]
    local_csr_rd[ByteIndex]
    immed[gprA_0, 0x0]
    local_csr_rd[CRCRemainder]
    immed[gprA_0, 0x0]
    local_csr_rd[ActLMAddr2BytIdx]
    immed[gprA_0, 0x0]
    local_csr_rd[XferIndex]
    immed[gprA_0, 0x0]
    br[firmware_done#]
