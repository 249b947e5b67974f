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
