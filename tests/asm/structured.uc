=== a chain of tests
.if (gprA_1 < gprB_1 && gprA_1 != 0x1234)
    immed[gprA_0, 1]
.elif_unsigned (gprA_1 >> 4 > 3 || bit(gprB_1, 2))
    immed[gprA_0, 2]
.else
    immed[gprA_0, 3]
.endif
br[firmware_done#]
=== loops
.while (gprA_1 & 0x80)
    .repeat
        .if (byte(gprA_2, 1) == 7)
            .continue
        .endif
        .break .if (gprA_2 == 0)
        alu[gprA_2, gprA_2, -, 1]
    .until (gprA_2 <= gprB_2)
    .if (gprA_3)
        nop
        .break
    .else
        alu[gprA_1, gprA_1, +, 1]
    .endif
.endw
br[firmware_done#]
=== operands that cannot be read together are copied
.if ($0 == $1 || gprA_1 == gprA_2)
    br[firmware_done#]
.endif
br[firmware_done#]
=== a break outside a loop
.if (gprA_1)
    .break
.endif
=== two elses
.if (gprA_1)
.else
.else
.endif
=== no end
.while (1)
nop
=== an operator that the core lacks
.if (gprA_1 * 3 == 6)
.endif
=== constants are 32-bit words: each of these holds
#for TEST [(0xffffffff < 0), (~0 >> 16 == 0xffff), (0x7fffffff + 1 < 0), ((1 << 32) - 1 == -1), (-7 / 2 == -3)]
    .if TEST
        nop
    .endif
#endloop
.if_unsigned (-1 > 1 && -1 * -1 == 1)
    br[firmware_done#]
.endif
=== a constant that is no word
.if (gprA_1 == 0x100000000 >> 4)
.endif
=== a test as a number, and a far word of local memory
.if (!gprA_1 == bit(*l$index1[9], 1))
    nop
.endif
br[firmware_done#]
---
=== a chain of tests
    alu[--, gprA_1, -, gprB_1]
    bge[L3079#]
    immed[gprB_0, 0x1234]
    alu[--, gprA_1, -, gprB_0]
    beq[L3079#]
    immed[gprA_0, 0x1]
    br[L3086#]
L3079#:
    alu_shf[gprB_0, --, B, gprA_1, >>4]
    alu[--, 0x3, -, gprB_0]
    bcc[L3083#]
    br_bclr[gprB_1, 2, L3085#]
L3083#:
    immed[gprA_0, 0x2]
    br[L3086#]
L3085#:
    immed[gprA_0, 0x3]
L3086#:
    br[firmware_done#]

=== loops
L3072#:
    alu[--, gprA_1, AND, 0x80]
    beq[L3086#]
L3074#:
    br=byte[gprA_2, 1, 0x7, L3078#]
    alu[--, --, B, gprA_2]
    beq[L3080#]
    alu[gprA_2, gprA_2, -, 0x1]
L3078#:
    alu[--, gprB_2, -, gprA_2]
    blt[L3074#]
L3080#:
    alu[--, --, B, gprA_3]
    beq[L3084#]
    nop
    br[L3086#]
L3084#:
    alu[gprA_1, gprA_1, +, 0x1]
    br[L3072#]
L3086#:
    br[firmware_done#]

=== operands that cannot be read together are copied
    alu[gprA_0, --, B, $xfer_1]
    alu[--, $xfer_0, -, gprA_0]
    beq[firmware_done#]
    alu[gprB_0, --, B, gprA_2]
    alu[--, gprA_1, -, gprB_0]
    beq[firmware_done#]
    br[firmware_done#]

=== a break outside a loop
error: this `.break` is not in a loop
 --> test.uc:2:6
  |
2 |     .break
  |      ^^^^^

=== two elses
error: nothing but `.endif` can follow `.else`
 --> test.uc:3:1
  |
3 | .else
  | ^^^^^

=== no end
error: this `.while` has no `.endw`
 --> test.uc:1:1
  |
1 | .while (1)
  | ^^^^^^

=== an operator that the core lacks
error: `*` cannot be applied to a register here
 --> test.uc:1:13
  |
1 | .if (gprA_1 * 3 == 6)
  |             ^

=== constants are 32-bit words: each of these holds
    nop
    nop
    nop
    nop
    nop
    br[firmware_done#]

=== a constant that is no word
error: 4294967296 does not fit 32 bits
 --> test.uc:1:1
  |
1 | .if (gprA_1 == 0x100000000 >> 4)
  | ^^^

=== a test as a number, and a far word of local memory
    immed[gprA_0, 0x0]
    alu[--, --, B, gprA_1]
    bne[L3076#]
    immed[gprA_0, 0x1]
L3076#:
    alu[gprA_0, --, B, gprA_0]
    alu[gprB_0, --, B, *l$index1[9]]
    alu_shf[gprB_0, 0x1, AND, gprB_0, >>1]
    alu[--, gprA_0, -, gprB_0]
    bne[L3082#]
    nop
L3082#:
    br[firmware_done#]
