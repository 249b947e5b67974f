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
=== an argument that expands to several
#pragma warning(disable: 4701)
#define FIELD 1, 7, 0
#define SECOND(a, b, c) b
#define HIGH(field) SECOND(field)
#if is_ct_const(HIGH(FIELD))
    immed[gprA_0, HIGH(FIELD)]
#endif
br[firmware_done#]
---
=== definitions, conditions and loops
    immed[gprA_0, 0x20]
    immed[gprA_1, 0x22]
    immed[gprB_1, 0x1]
    immed[gprB_2, 0x2]
    br[firmware_done#]

=== macros: overloads, recursion, and labels of their own
L3072#:
    alu[gprA_1, gprA_1, -, 0x1]
    bne[L3072#]
    beq[L3072#]
L3075#:
    alu[gprA_2, gprA_2, -, 0x1]
    bne[L3075#]
    beq[L3078#]
L3078#:
    nop
    nop
    br[firmware_done#]

=== a captured argument
warning: the local register `tmp` of macro `double` captures an argument
  --> test.uc:5:27
   |
 5 |     alu_shf[value, --, B, value, <<1]
   |                           ^^^^^ this is the macro's `tmp`, not the caller's
   |
  ::: test.uc:11:1
   |
11 | double(tmp)
   | ----------- in this use of macro `double`
   |
  ::: test.uc:3:10
   |
 3 |     .reg tmp
   |          --- declared here
   |
   = help: rename one of the two

    immed[gprA_0, 0x1]
    immed[gprB_0, 0x1]
    alu_shf[gprA_0, --, B, gprA_0, <<1]
    immed[gprA_0, 0x1]
    alu_shf[gprA_0, --, B, gprA_0, <<1]
    br[firmware_done#]

=== an error inside macros and a loop
error: the constant 400 is not from 0 to 255
 --> test.uc:2:28
  |
2 |     alu[gprA_1, gprA_1, +, value]
  |                            ^^^^^
  |
 ::: test.uc:5:5
  |
5 |     inner(value * 2)
  |     ---------------- in this use of macro `inner`
  |
 ::: test.uc:8:5
  |
8 |     outer(N)
  |     -------- in this use of macro `outer`
  |
 ::: test.uc:7:1
  |
7 | #for N [1, 200]
  | --------------- in this loop
  |
  = help: load it into a register with `immed`

=== an error inside an included file
error: there is no register `nowhere` here
 --> broken.uc:2:9
  |
2 |     alu[nowhere, --, B, 0]
  |         ^^^^^^^
  |
 ::: broken.uc:4:1
  |
4 | broken()
  | -------- in this use of macro `broken`
  |
 ::: test.uc:1:1
  |
1 | #include "broken.uc"
  | -------------------- in the file included here
  |
  = help: declare it with `.reg nowhere`

=== the wrong number of arguments
error: `one` takes 1 argument(s), but is given 2
 --> test.uc:3:1
  |
3 | one(1, 2)
  | ^^^
  |
 ::: test.uc:1:1
  |
1 | #macro one(a)
  | ------------- defined here

=== a macro that uses itself
error: runaway expansion: this is nested more than 100 deep
 --> test.uc:2:5
  |
2 |     again()
  |     ^^^^^^^
  |
 ::: test.uc:2:5
  |
2 |     again()
  |     ------- in this use of macro `again`
  |
 ::: test.uc:4:1
  |
4 | again()
  | ------- in this use of macro `again`
  |
  = help: look for a macro that uses itself, or a file that includes itself

=== a file that includes itself
error: runaway expansion: this is nested more than 100 deep
 --> itself.uc:1:1
  |
1 | #include "itself.uc"
  | ^^^^^^^^^^^^^^^^^^^^
  |
 ::: itself.uc:1:1
  |
1 | #include "itself.uc"
  | -------------------- in the file included here
  |
 ::: test.uc:1:1
  |
1 | #include "itself.uc"
  | -------------------- in the file included here
  |
  = help: look for a macro that uses itself, or a file that includes itself

=== a loop that never ends
error: runaway expansion: the source has grown past 4000000 tokens
 --> test.uc:1:1
  |
1 | #while 1
  | ^^^^^^^^
  |
  = help: look for a loop or a macro that never ends

=== a block that never ends
error: this `#ifdef` has no `#endif`
 --> test.uc:1:1
  |
1 | #ifdef X
  | ^^^^^^^^

=== a closer with no opener
error: this `#endm` has no `#macro`
 --> test.uc:1:1
  |
1 | #endm
  | ^^^^^

=== a comment that never ends
error: this comment never ends
 --> test.uc:1:5
  |
1 | nop /* and then
  |     ^

=== a division by zero
error: 1 / 0 divides by zero
 --> test.uc:1:7
  |
1 | #if 1 / 0
  |       ^

=== a message of the source's own
error: 3 is too small
 --> test.uc:2:1
  |
2 | #error SIZE is too small
  | ^^^^^^^^^^^^^^^^^^^^^^^^

=== an argument that expands to several
    immed[gprA_0, 0x7]
    br[firmware_done#]
