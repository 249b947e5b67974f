=== definitions, conditions and loops
#define BASE (1 << 4)
#define TWICE(x) ((x) * 2)
#define_eval N 0
#while (N < 2)
    immed[gprA_/**/N, TWICE(BASE + N)]
    #define_eval N (N + 1)
#endloop
#for R [gprB_1, gprB_2]
    #if streq(R, gprB_1) && defined(BASE) && !defined MISSING
        immed[R, log2(BASE) > 3 ? 1 : 0]
    #elif isnum(R)
        #error not reached
    #else
        immed[R, 2]
    #endif
#endloop
#undef BASE
#ifndef BASE
    br[firmware_done#]
#endif
=== macros: overloads, recursion, and labels of their own
#macro spin(counter, after)
again#:
    alu[counter, counter, -, 1]
    bne[again#]
    beq[after]
#endm
#macro spin[counter]
    spin(counter,
         again#)
    again#:
#endm
#macro nops(n)
    #if n > 0
        nop
        nops(n - 1)
    #endif
#endm
again#: spin(gprA_1, again#)
spin[gprA_2]
nops(2)
br[firmware_done#]
=== a captured argument
#macro double(value)
    .begin
    .reg tmp
    immed[tmp, 1]
    alu_shf[value, --, B, value, <<1]
    .end
#endm
.reg tmp other
immed[other, 1]
double(other)
double(tmp)
br[firmware_done#]
=== an error inside macros and a loop
#macro inner(value)
    alu[gprA_1, gprA_1, +, value]
#endm
#macro outer(value)
    inner(value * 2)
#endm
#for N [1, 200]
    outer(N)
#endloop
=== an error inside an included file
#include "broken.uc"
=== the wrong number of arguments
#macro one(a)
#endm
one(1, 2)
=== a macro that uses itself
#macro again()
    again()
#endm
again()
=== a file that includes itself
#include "itself.uc"
=== a loop that never ends
#while 1
#endloop
=== a block that never ends
#ifdef X
nop
=== a closer with no opener
#endm
=== a comment that never ends
nop /* and then
=== a division by zero
#if 1 / 0
#endif
=== a message of the source's own
#define SIZE 3
#error SIZE is too small
