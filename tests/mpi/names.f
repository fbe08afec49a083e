C     libopenib_f77 with variables shorter than, equal to and longer
C     than the port name. Each sits between guard characters.
C     With the argument "fatal", errors keep their default handler.
      PROGRAM NAMES
      IMPLICIT NONE
      INCLUDE 'mpif.h'
      CHARACTER*(MPI_MAX_PORT_NAME) LONG
      CHARACTER*40 PADDED
      CHARACTER*8 MODE
      INTEGER IERR, I, INFO

      CALL MPI_INIT(IERR)
      CALL GET_COMMAND_ARGUMENT(1, MODE)
      IF (MODE .NE. 'fatal') CALL MPI_COMM_SET_ERRHANDLER(
     &    MPI_COMM_WORLD, MPI_ERRORS_RETURN, IERR)

      PADDED = '  a port'
      CALL MPI_PUBLISH_NAME(' the service  ', MPI_INFO_NULL, PADDED,
     &                      IERR)
      CALL EXPECT(IERR .EQ. MPI_SUCCESS, 'publishing')
      CALL LOOKUP('the service', 256, 'a port', MPI_SUCCESS)
      CALL LOOKUP('   the service ', 7, 'a port', MPI_SUCCESS)
      CALL LOOKUP('the service', 6, 'a port', MPI_SUCCESS)
      CALL LOOKUP('the service', 2000, 'a port', MPI_SUCCESS)
      CALL LOOKUP('the service', 5, ' ', MPI_ERR_TRUNCATE)
      CALL LOOKUP('the service', 0, ' ', MPI_ERR_TRUNCATE)
      CALL LOOKUP('the servic', 256, ' ', MPI_ERR_NAME)
      CALL MPI_UNPUBLISH_NAME('the service ', MPI_INFO_NULL, 'a port',
     &                        IERR)
      CALL EXPECT(IERR .EQ. MPI_SUCCESS, 'unpublishing')
      CALL LOOKUP('the service', 256, ' ', MPI_ERR_NAME)

C     The longest port, through the PMPI twins, with an info object.
      DO 10 I = 1, LEN(LONG)
          LONG(I:I) = CHAR(ICHAR('a') + MOD(I, 26))
   10 CONTINUE
      CALL MPI_INFO_CREATE(INFO, IERR)
      CALL MPI_INFO_SET(INFO, 'range', 'session', IERR)
      CALL PMPI_PUBLISH_NAME('long', INFO, LONG, IERR)
      CALL EXPECT(IERR .EQ. MPI_SUCCESS, 'publishing by PMPI')
      CALL LOOKUP('long', LEN(LONG), LONG, MPI_SUCCESS)
      CALL PMPI_LOOKUP_NAME('long', INFO, PADDED, IERR)
      CALL EXPECT(IERR .EQ. MPI_ERR_TRUNCATE, 'looking up by PMPI')
      CALL PMPI_UNPUBLISH_NAME('long', INFO, LONG, IERR)
      CALL EXPECT(IERR .EQ. MPI_SUCCESS, 'unpublishing by PMPI')
      CALL MPI_INFO_FREE(INFO, IERR)

      PRINT '(A)', 'ok names'
      CALL MPI_FINALIZE(IERR)
      END

      SUBROUTINE LOOKUP(SERVIC, LENGTH, PORT, STATUS)
      IMPLICIT NONE
      INCLUDE 'mpif.h'
      CHARACTER*(*) SERVIC, PORT
      INTEGER LENGTH, STATUS, IERR
      CHARACTER*2100 AREA
      CHARACTER*40 WHAT

      WRITE (WHAT, '(A, A, I5)') SERVIC, ' into', LENGTH
      AREA = REPEAT('#', LEN(AREA))
      CALL MPI_LOOKUP_NAME(SERVIC, MPI_INFO_NULL, AREA(2:LENGTH + 1),
     &                     IERR)
      CALL EXPECT(IERR .EQ. STATUS, 'the status of ' // WHAT)
      CALL EXPECT(AREA(2:LENGTH + 1) .EQ. PORT, 'the port of ' // WHAT)
      CALL EXPECT(AREA(1:1) .EQ. '#' .AND.
     &            VERIFY(AREA(LENGTH + 2:), '#') .EQ. 0,
     &            'the guards of ' // WHAT)
      END

      SUBROUTINE EXPECT(HOLDS, WHAT)
      IMPLICIT NONE
      LOGICAL HOLDS
      CHARACTER*(*) WHAT

      IF (HOLDS) RETURN
      PRINT '(A, A)', 'FAILED: ', WHAT
      STOP 1
      END
