// NCCL's collectives are simulated as work in a stream, which MPI carries out. A single rank needs no MPI.
#include <algorithm>
#include <cstring>
#include <mpi.h>
#include <nccl.h>
#include <vector>

#include "test/cuda/simulator/simulator.h"

struct ncclComm {
    MPI_Comm mpi; // a separate communicator, so that a late collective cannot meet one of the host's
    int ranks;
};

namespace {

const char ID[] = "the first rank's id";

struct Transfer {
    void *data;
    size_t bytes;
    int peer;
    bool sends;
};

struct Group {
    bool open = false;
    std::vector<Transfer> transfers;
    ncclComm_t communicator = nullptr;
    cudaStream_t stream = nullptr;
} group;

ncclResult_t enqueue(cudaStream_t stream, bool valid, std::function<void()> work) {
    if (!valid) return ncclInvalidArgument;
    simulator::enqueue(stream, std::move(work));
    return ncclSuccess;
}

// With a single rank, every collective is a copy.
ncclResult_t collective(ncclComm_t communicator, cudaStream_t stream, bool valid, void *to, const void *from,
                        size_t bytes, std::function<void()> among_several) {
    if (communicator->ranks > 1) return enqueue(stream, valid, std::move(among_several));
    return enqueue(stream, valid, [=] { memmove(to, from, bytes); });
}

// Outside a group, a rank's send would wait for ever for the receive that follows it.
ncclResult_t add_to_group(Transfer transfer, ncclDataType_t type, ncclComm_t communicator,
                          cudaStream_t stream) {
    if (!group.open) return ncclInvalidUsage;
    if (type != ncclUint8 || !simulator::is_device_memory(transfer.data, transfer.bytes))
        return ncclInvalidArgument;
    group.transfers.push_back(transfer);
    group.communicator = communicator;
    group.stream = stream;
    return ncclSuccess;
}

} // namespace

using simulator::is_device_memory;

#define MAY_FAIL_NCCL()                                                                                      \
    if (simulator::call_fails(__func__)) return ncclSystemError

const char *ncclGetErrorString(ncclResult_t /*result*/) { return "simulated NCCL error"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    MAY_FAIL_NCCL();
    memcpy(uniqueId->internal, ID, sizeof ID);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    MAY_FAIL_NCCL();
    if (memcmp(commId.internal, ID, sizeof ID) != 0) return ncclInvalidArgument;
    if (nranks == 1) {
        *comm = new ncclComm{MPI_COMM_NULL, 1};
        return ncclSuccess;
    }
    std::vector<int> devices(nranks);
    const int mine = simulator::current_device();
    MPI_Allgather(&mine, 1, MPI_INT, devices.data(), 1, MPI_INT, MPI_COMM_WORLD);
    if (std::count(devices.begin(), devices.end(), mine) > 1) return ncclInvalidUsage;
    *comm = new ncclComm{MPI_COMM_NULL, nranks};
    MPI_Comm_split(MPI_COMM_WORLD, 0, rank, &(*comm)->mpi);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    if (comm->ranks > 1) MPI_Comm_free(&comm->mpi);
    return ncclCommAbort(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t *asyncError) {
    *asyncError = simulator::call_fails(__func__) ? ncclRemoteError : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
    MAY_FAIL_NCCL();
    return collective(
        comm, stream,
        datatype == ncclFloat32 && op == ncclSum && is_device_memory(recvbuff, 4 * recvcount) &&
            is_device_memory(sendbuff, 4 * recvcount * comm->ranks),
        recvbuff, sendbuff, 4 * recvcount,
        [=] { MPI_Reduce_scatter_block(sendbuff, recvbuff, (int)recvcount, MPI_FLOAT, MPI_SUM, comm->mpi); });
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
    MAY_FAIL_NCCL();
    const int bytes = (int)sendcount;
    return collective(comm, stream,
                      datatype == ncclUint8 && is_device_memory(sendbuff, sendcount) &&
                          is_device_memory(recvbuff, sendcount * comm->ranks),
                      recvbuff, sendbuff, sendcount, [=] {
                          MPI_Allgather(sendbuff, bytes, MPI_BYTE, recvbuff, bytes, MPI_BYTE, comm->mpi);
                      });
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    MAY_FAIL_NCCL();
    return collective(comm, stream,
                      datatype == ncclUint32 && op == ncclMax && is_device_memory(sendbuff, 4 * count) &&
                          is_device_memory(recvbuff, 4 * count),
                      recvbuff, sendbuff, 4 * count, [=] {
                          MPI_Allreduce(sendbuff, recvbuff, (int)count, MPI_UINT32_T, MPI_MAX, comm->mpi);
                      });
}

ncclResult_t ncclGroupStart() {
    group = {true, {}, nullptr, nullptr};
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    MAY_FAIL_NCCL();
    return add_to_group({(void *)sendbuff, count, peer, true}, datatype, comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    MAY_FAIL_NCCL();
    return add_to_group({recvbuff, count, peer, false}, datatype, comm, stream);
}

ncclResult_t ncclGroupEnd() {
    MAY_FAIL_NCCL();
    group.open = false;
    const Transfer first = group.transfers.front(), last = group.transfers.back();
    const bool valid =
        group.communicator->ranks > 1 || (first.sends && !last.sends && first.bytes == last.bytes);
    return collective(group.communicator, group.stream, valid, last.data, first.data, first.bytes,
                      [transfers = group.transfers, mpi = group.communicator->mpi] {
                          std::vector<MPI_Request> requests(transfers.size());
                          for (size_t i = 0; i < transfers.size(); i++) {
                              const Transfer &t = transfers[i];
                              if (t.sends)
                                  MPI_Isend(t.data, (int)t.bytes, MPI_BYTE, t.peer, 0, mpi, &requests[i]);
                              else
                                  MPI_Irecv(t.data, (int)t.bytes, MPI_BYTE, t.peer, 0, mpi, &requests[i]);
                          }
                          MPI_Waitall((int)requests.size(), requests.data(), MPI_STATUSES_IGNORE);
                      });
}
