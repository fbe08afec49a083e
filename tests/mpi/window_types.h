// What the one-sided tests share: windows of each kind, and MPI's predefined types and operations
// with a reference for them.
#pragma once

#include "tests/mpi/harness.h"

typedef enum { kCreated, kAllocated, kDynamic, kWindowKindCount } WindowKind;

typedef struct {
    WindowKind kind;
    MPI_Win handle;
    char* memory;
    MPI_Aint* starts;  // the displacement of each rank's memory
} TestWindow;

// Both are collective. The memory starts as zeros, and the unit is a byte. Unless MPI allocates it,
// it is a buffer that --gpu can put on the GPU.
TestWindow open_test_window(WindowKind kind, MPI_Aint bytes);
void close_test_window(TestWindow* window);

// kIndex: integers that take no logical operation.
enum { kInteger = 1, kIndex = 2, kReal = 4, kComplex = 8, kLogical = 16, kByte = 32, kPair = 64 };

// A number in memory.
typedef struct {
    enum { kAbsent, kSigned, kUnsigned, kFloating } form;
    int size;
    int offset;
} Field;

typedef struct {
    const char* name;
    MPI_Datatype type;
    int kind;
    int extent;
    Field first;
    Field second;  // the imaginary part, or the index
} BasicType;

typedef struct {
    MPI_Op op;
    int kinds;
} Operator;

extern const BasicType kBasicTypes[];
extern const int kBasicTypeCount;
extern const Operator kOperators[];
extern const int kOperatorCount;

// These take any alignment, and leave an element's padding alone.
void set_element(const BasicType* basic, char* element, int first, int second);
void copy_element(const BasicType* basic, char* to, const char* from);
void combine_element(const BasicType* basic, MPI_Op op, char* element, const char* operand);
// Compares the numbers by value, and all other bytes exactly.
bool same_elements(const BasicType* basic, const char* one, const char* other, int bytes);
