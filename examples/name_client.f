C     Finds name_server.c by name, sends it 1 MiB and checks the reply.
C     Run it on one rank. PORT is shorter than MPI_MAX_PORT_NAME, which
C     Open MPI's own binding cannot cope with, so link with ours:
C
C         mpifort name_client.f -lopenib_f77
C
      PROGRAM CLIENT
      IMPLICIT NONE
      INCLUDE 'mpif.h'
      INTEGER N
      PARAMETER (N = 262144)
      CHARACTER*256 PORT
      INTEGER NUMS(N), SERVER, I, IERR
      SAVE NUMS

      CALL MPI_INIT(IERR)

C     The server may not have published its name yet.
      CALL MPI_COMM_SET_ERRHANDLER(MPI_COMM_WORLD, MPI_ERRORS_RETURN,
     &                             IERR)
      DO 10 I = 1, 60
          CALL MPI_LOOKUP_NAME('doubler', MPI_INFO_NULL, PORT, IERR)
          IF (IERR .EQ. MPI_SUCCESS) GO TO 20
          CALL SLEEP(1)
   10 CONTINUE
      PRINT '(A)', 'client: nobody has published the name doubler'
      CALL MPI_ABORT(MPI_COMM_WORLD, 1, IERR)

   20 CALL MPI_COMM_CONNECT(PORT, MPI_INFO_NULL, 0, MPI_COMM_SELF,
     &                      SERVER, IERR)
      DO 30 I = 1, N
          NUMS(I) = I
   30 CONTINUE
      CALL MPI_SENDRECV_REPLACE(NUMS, N, MPI_INTEGER, 0, 0, 0, 0,
     &                          SERVER, MPI_STATUS_IGNORE, IERR)
      DO 40 I = 1, N
          IF (NUMS(I) .NE. 2 * I) THEN
              PRINT '(A, I7)', 'client: wrong integer at', I
              CALL MPI_ABORT(MPI_COMM_WORLD, 1, IERR)
          END IF
   40 CONTINUE
      PRINT '(A)', 'client: 1 MiB came back doubled'

      CALL MPI_COMM_DISCONNECT(SERVER, IERR)
      CALL MPI_FINALIZE(IERR)
      END
